"""Seeded calls of the kinds that FlashMLA's own suite makes, held to that suite's bounds against float64.

A card draws many more of them, and larger ones.
"""

import random

import pytest
import torch

from latentc.compat import flash_mla
from tests import cases
from tests.runtime.test_flash_mla import VALUES, attend, call, decode

SEEDS = range(24 if torch.cuda.is_available() else 6)
INVALID = [-(2**31), -1, 2**31 - 1, 114514]


@pytest.fixture
def draw(seed):
    """The suite makes bf16 the default type, which nothing of ours may pick up."""
    torch.manual_seed(seed)
    torch.set_default_dtype(torch.bfloat16)
    yield random.Random(seed).choice
    torch.set_default_dtype(torch.float32)


def assert_within(got, want, absolute, relative, cosine=1e-7):
    got, want, is_finite = got.double(), want.double(), want.isfinite()
    assert torch.equal(got[~is_finite], want[~is_finite])
    got, want = got[is_finite], want[is_finite]
    error = (got - want).abs()
    assert ((error < absolute) | (error < relative * (want.abs() + 1e-6))).all()
    assert error.square().sum() <= cosine * (got.square() + want.square()).sum()


def batch_for(runner, draw):
    return draw([1, 6, 37]) if runner.kernels == "triton" else 2


def with_gaps(tensor):
    return torch.nn.functional.pad(tensor, (0, 16))[..., :-16]


def sinks_for(heads, draw):
    infinities = torch.tensor([0, 0, torch.inf, -torch.inf])[torch.randint(4, (heads,))]
    return draw([None, torch.randn(heads, dtype=torch.float32) + infinities])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.quick("reference-0", "interpret-0")
def test_dense_decoding(runner, draw):
    heads, key_heads = draw([(1, 1), (3, 3), (9, 1), (63, 3), (64, 8), (126, 2), (128, 1)])
    batch, queries, causal = batch_for(runner, draw), draw([1, 2, 4]), draw([False, True])
    lengths = torch.tensor([draw([0, 3, 20, 140]) for _ in range(batch)], dtype=torch.int32)
    q, keys = torch.randn(batch, queries, heads, 576) / 10, torch.randn(batch, 256, key_heads, 576) / 10
    table = cases.block_table(batch, 256, 64)
    cache = cases.poisoned_cache(keys, lengths.tolist(), 256, table, 64)
    table[64 * torch.arange(4) >= lengths[:, None]] = 2147480000
    out, lse = decode(runner, q, cache, table, lengths, causal=causal)
    ends = lengths[:, None] + causal * torch.arange(1 - queries, 1)
    for number, own in enumerate(torch.arange(heads).chunk(key_heads)):
        visible = torch.arange(256) < ends[..., None]
        right, _, right_lse = attend(q[:, :, own], keys[:, None, :, number], visible, 576**-0.5)
        assert_within(out[:, :, own], right.bfloat16(), 8e-4, 2.01 / 128, 5e-6)
        assert_within(lse.mT[:, :, own], right_lse, 1e-6, 8.01 / 65536)


def selection_in_a_cache(batch, queries, width, draw):
    """A cache whose blocks lie apart and whose unselected rows are NaN, slots, their counts, rows and visibility."""
    count, block_size = draw([64, 576]), draw([2, 53, 61, 64, 576])
    blocks = 2 * count // block_size + 1
    slots = torch.rand(batch, queries, blocks * block_size, dtype=torch.float32).topk(count).indices
    slots[torch.rand(slots.shape) < draw([0, 0, 0.3, 2])] = -1
    lengths = draw([None, torch.randint(count + 1, (batch,), dtype=torch.int32)])
    visible = (slots >= 0) & (torch.arange(count) < (count if lengths is None else lengths[:, None, None]))
    is_unused = torch.ones(blocks * block_size, dtype=torch.bool).index_fill(0, slots[visible], False)
    rows = torch.randn(blocks, block_size, width) / 10
    if width == VALUES:
        pages, rows = cases.pack_with_exponents(rows, "fp8_page_v4")
        fields = [field.view(blocks, block_size, -1) for field in pages.flatten(1).split(576 * block_size, 1)]
    else:
        pages, latent = cases.pack_fp8_rows(*rows.split(VALUES, -1))
        fields, rows = [pages], torch.cat([latent, rows[..., VALUES:].double()], -1)
    for field in fields:
        field[is_unused.view(blocks, block_size)] = 0xFF
    spare = -pages[0].numel() % 576 if width == VALUES else pages.shape[2]
    cache = torch.nn.functional.pad(pages.flatten(1), (0, spare))[:, : pages[0].numel()]
    cache = cache.view(blocks, block_size, 1, -1).view(torch.float8_e4m3fn)
    return cache, with_gaps(slots.int()), lengths, rows.flatten(0, 1)[slots], visible


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("width", "caches"), [(576, 1), (512, 1), (512, 2)])
@pytest.mark.quick("512-2-2")
def test_sparse_decoding(runner, width, caches, draw):
    batch, queries, heads = batch_for(runner, draw), draw([1, 3]), draw([64, 128])
    q, sinks = with_gaps(torch.randn(batch, queries, heads, width).clamp(-1, 1)), sinks_for(heads, draw)
    first, *others = selections = [selection_in_a_cache(batch, queries, width, draw) for _ in range(caches)]
    settings = dict(indices=first[1], topk_length=first[2], attn_sink=sinks, softmax_scale=width**-0.55)
    for cache, slots, lengths, *_ in others:
        settings |= dict(extra_k_cache=cache, extra_indices_in_kvcache=slots, extra_topk_length=lengths)
    out, lse = decode(runner, q, first[0], is_fp8_kvcache=True, **settings)
    keys, visible = (torch.cat([each[field] for each in selections], 2) for field in (3, 4))
    right, _, right_lse = attend(q, keys, visible, width**-0.55, sinks)
    # The suite allows 5e-6. Rounding the two caches' parts before they are merged would come close to that.
    assert_within(out, right.bfloat16(), 1e-3, 2.01 / 128, 3.5e-6)
    assert_within(lse.mT, right_lse, 1e-6, 8.01 / 65536)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.quick("reference-0", "interpret-0")
def test_sparse_prefill(runner, draw):
    queries, heads, width, keys = batch_for(runner, draw), draw([64, 128]), draw([512, 576]), draw([95, 592])
    count, offsets = draw([128, 512]), [-0.05, -0.01, 0.02, 0.05]
    q, kv = (with_gaps(torch.randn(*shape, width) / 10 + draw(offsets)) for shape in [(queries, heads), (keys, 1)])
    listed = torch.rand(queries, max(keys, count), dtype=torch.float32).topk(count).indices
    listed = listed.where(listed < keys, torch.tensor([keys, *INVALID])[torch.randint(5, listed.shape)])
    lengths, sinks = draw([None, torch.randint(count + 1, (queries,), dtype=torch.int32)]), sinks_for(heads, draw)
    given = q, kv, with_gaps(listed.int()[:, None]), 0.5, VALUES, sinks, lengths
    out, largest, lse = call(runner, flash_mla.flash_mla_sparse_fwd, *given)
    visible = (listed >= 0) & (listed < keys) & (torch.arange(count) < (count if lengths is None else lengths[:, None]))
    right, right_largest, right_lse = attend(q, kv[listed.clamp(0, keys - 1), 0], visible, 0.5, sinks)
    assert_within(out, right, 8e-4, 3.01 / 128, 7e-6)
    assert_within(largest, right_largest, 1e-6, 2.01 / 65536)
    assert_within(lse, right_lse, 1e-6, 2.01 / 65536)

"""Wrong metadata is named where it is checked, and stays in bounds where it is not.

On a GPU, also run: PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m pytest -m gpu <this file>
"""

import dataclasses

import pytest
import torch

import latentc
from latentc.ir import KvUpdate, formats
from latentc.runtime import AttentionBuilder, Batch, build_metadata
from tests import cases
from tests.runtime.helpers import DEVICES

HUGE = 2**31 - 1
READERS = {
    "dense": lambda: cases.attention_case((20, 40), [1, 3], oracle=False)[0],
    "balanced": lambda: cases.attention_case((20, 90), [1, 3], oracle=False)[0],
    "expanded": lambda: cases.attention_case((20, 40), [1, 3], projected=(16, 16), form="expanded", oracle=False)[0],
    "sparse 8-bit": lambda: cases.attention_case((20, 40), [1, 3], selected=32, fp8=True, oracle=False)[0],
    "indexer 8-bit": lambda: cases.indexer_case((20, 40), [1, 3], fp8=True)[0],
}
# A real model's sizes, for which a card may have schedules of its own.
REAL_SIZES = dict(lengths=(20, 300), queries=[1, 3], heads=64, latent=512, rope=64, page_size=64, dtype=torch.bfloat16)
FULL_SIZE = {
    "dense": {},
    "dense 8-bit": {"fp8": True},
    "expanded": {"projected": (128, 128), "form": "expanded"},
    "sparse": {"selected": 64},
    "few rows": {"queries": 1, "heads": 16},
    "few rows, small pages": {"queries": 1, "heads": 16, "page_size": 16},
}
MISTAKES = [
    ("block_table", lambda table: table + 7),
    ("block_table", lambda table: torch.full_like(table, HUGE)),
    ("block_table", lambda table: -2 - table),
    ("key_end", lambda end: end + 200),
    ("key_end", lambda end: torch.full_like(end, HUGE)),
    ("query_start_loc", lambda starts: starts * 1000),
    ("query_start_loc", lambda starts: starts.flip(0)),
    ("query_start_loc", lambda starts: starts - HUGE),
]


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.quick("reference", "expanded", "sparse 8-bit")
def test_readers(runner, kind):
    """The interpreter traps any access out of bounds; on a GPU, the sanitizer does."""
    assert_named_or_contained(runner, READERS[kind]())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FULL_SIZE)
def test_readers_at_full_size(kind):
    op, _ = cases.attention_case(**REAL_SIZES | FULL_SIZE[kind], oracle=False)
    assert_named_or_contained(cases.Runner("triton"), op)


def assert_named_or_contained(runner, op):
    right = runner(op)
    mistakes = [(name, spoil) for name, spoil in MISTAKES if name in op.tensors()]
    for name, spoil in mistakes:
        bad = dataclasses.replace(op, **{name: spoil(getattr(op, name))})
        with pytest.raises(ValueError, match=name):
            runner(dataclasses.replace(bad, checked=True))
        assert [result.shape for result in runner(bad, checks=False)] == [result.shape for result in right]
    for name in dict(mistakes):
        with pytest.raises(ValueError, match=f"{name} has dtype torch.float32"):
            runner(dataclasses.replace(op, **{name: getattr(op, name).float()}))


def test_indices_outside_the_sequence_select_nothing(runner):
    op = READERS["sparse 8-bit"]()
    for index in (HUGE, -HUGE, 48):
        out, lse = runner(dataclasses.replace(op, indices=torch.full_like(op.indices, index)), checks=False)
        assert not out.any() and (lse == -torch.inf).all()


@pytest.mark.parametrize("cache_format", formats.FORMATS)
def test_writes(runner, cache_format):
    values = 192 if cache_format == formats.FP4_ROW else 96
    width = values if cache_format == formats.PLAIN else formats.latent_bytes(cache_format, values)
    guarded = torch.zeros(4, 16, width, dtype=torch.float32 if cache_format == formats.PLAIN else torch.uint8)

    def update(slots, cache, **settings):
        rows = torch.ones(len(slots), values)
        return KvUpdate(
            latent_cache=cache, rope_cache=None, latent=rows, rope=None, slot_mapping=torch.tensor(slots),
            cache_format=cache_format, **settings,
        )  # fmt: skip

    for slots in ([5, 32], [5, -2], [5, 2**40], [5, 2**32 + 6], [5, -(2**32)], [5, 5]):
        with pytest.raises(ValueError, match="slot_mapping holds"):
            runner(update(slots, guarded[1:3], checked=True))
        assert not guarded.any()
        alone, right = torch.zeros_like(guarded[1:3]), torch.zeros_like(guarded[1:3])
        runner(update([5, -1], right))
        for cache in (guarded[1:3], alone):
            runner(update(slots, cache), checks=False)
            assert torch.equal(cache, right)
        assert not guarded[0].any() and not guarded[3].any()
        guarded.zero_()


@pytest.mark.parametrize("device", DEVICES)
def test_batches(device):
    def tensor(values):
        return torch.tensor(values, device=device)

    builders = {"attention": AttentionBuilder(4)}
    good = Batch.ragged(tensor([1, 2]), tensor([5, 2]), tensor([[1, 2], [3, 0]]), 4, tokens=4)
    for name, wrong in [
        ("seq_lens", tensor([9, 2])),
        ("seq_lens", tensor([5, 1])),
        ("query_start_loc", tensor([0, 3, 1])),
        ("query_start_loc", tensor([0, 1, 5])),
        ("positions", tensor([HUGE, 0, -9, 0])),
        ("block_table", tensor([[1, -2], [3, 0]])),
    ]:
        bad = dataclasses.replace(good, **{name: wrong})
        with pytest.raises(ValueError, match=name):
            build_metadata(builders, bad, checked=True)
        slots = builders["attention"].slots(bad)
        assert ((slots >= -1) & (slots < 16)).all()
    for name, wrong in [
        ("seq_lens", good.seq_lens.float()),
        ("block_table", good.block_table[:1]),
        ("block_table", good.block_table.to("meta")),
        ("query_start_loc", good.query_start_loc[1:]),
        ("block_size", 6),
    ]:
        with pytest.raises(ValueError, match=name):
            build_metadata(builders, dataclasses.replace(good, **{name: wrong}))


@pytest.mark.gpu
def test_metadata_on_the_wrong_device_is_named():
    q, cache = torch.zeros(1, 1, 4, 32, device="cuda"), torch.zeros(2, 16, 32, device="cuda")
    with pytest.raises(ValueError, match="block_table is on cpu"):
        latentc.ops.mla_attention(q, None, cache, None, 1.0, block_table=torch.zeros(1, 1, dtype=torch.int32))

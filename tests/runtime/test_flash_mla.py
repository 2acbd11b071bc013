"""The FlashMLA interface, against its documented behaviour computed in float64."""

import inspect

import pytest
import torch

from latentc.compat import flash_mla
from latentc.ir import MlaAttention
from tests import cases

WIDTH, VALUES, HEADS = 576, 512, 4


def attend(q, keys, visible, scale, sinks=None):
    """`q` `[..., heads, width]` over its own `keys` `[..., keys, width]`. Returns the output, maximum and LSE."""
    keys = keys.double().masked_fill(~visible[..., None], 0)
    logits = (scale * q.double() @ keys.mT).masked_fill(~visible[..., None, :], -torch.inf)
    lse = logits.logsumexp(-1)
    total = lse if sinks is None else lse.logaddexp(sinks.double())
    out = (logits - total[..., None]).exp().nan_to_num(0.0) @ keys[..., :VALUES]
    return out, logits.amax(-1), lse.masked_fill(lse == -torch.inf, torch.inf)


def call(runner, function, *args, **kwargs):
    def placed(argument):
        return runner._place(argument, {}) if isinstance(argument, torch.Tensor) else argument

    results = function(*map(placed, args), **{name: placed(a) for name, a in kwargs.items()}, kernels=runner.kernels)
    return [result.cpu() for result in results]


def decode(runner, q, cache, table=None, lengths=None, **settings):
    metadata, splits = flash_mla.get_mla_metadata(lengths, HEADS, 1)
    return call(
        runner, flash_mla.flash_mla_with_kvcache, q, cache, table, lengths, VALUES, metadata, splits, **settings
    )


def assert_results(out, lse, right_out, right_lse):
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    cases.assert_near(out, right_out, torch.bfloat16)
    assert not out[right_lse == torch.inf].any()
    torch.testing.assert_close(lse.double(), right_lse, atol=1e-3, rtol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_dense_decoding(runner, causal):
    lengths, table = torch.tensor([70, 0, 1], dtype=torch.int32), cases.block_table(3, 128, 64)
    q, keys = torch.randn(3, 2, HEADS, WIDTH).bfloat16(), torch.randn(3, 128, WIDTH).bfloat16()
    cache = cases.poisoned_cache(keys, lengths.tolist(), 128, table, 64)[:, :, None]
    out, lse = decode(runner, q, cache, table, lengths, causal=causal)
    ends = lengths[:, None] - torch.tensor([causal, 0]).int()
    right, _, right_lse = attend(q, keys[:, None], torch.arange(128) < ends[..., None], WIDTH**-0.5)
    assert lse.shape == (3, HEADS, 2)
    assert_results(out, lse.mT, right, right_lse)


def fp8_scope(blocks, spare_rows):
    """A cache whose blocks may lie apart, its decoded rows, and indices with repeats and gaps."""
    rope = torch.randn(blocks, 64 + spare_rows, 64).bfloat16()
    packed, latent = cases.pack_fp8_rows(torch.randn(blocks, 64 + spare_rows, VALUES), rope)
    indices = torch.randint(-1, blocks * 64, (2, 2, 32), dtype=torch.int32)
    indices[..., 1], indices[..., 5], indices[1, 1] = indices[..., 0], -1, -1
    rows = torch.cat([latent, rope.double()], -1)[:, :64].flatten(0, 1)
    return packed[:, :64, None].view(torch.float8_e4m3fn), rows[indices.long()], indices


@pytest.mark.parametrize("extra", [False, True])
def test_sparse_decoding(runner, extra):
    q, sinks = torch.randn(2, 2, HEADS, WIDTH).bfloat16(), torch.tensor([0.5, 3.0, -torch.inf, torch.inf])
    (cache, keys, indices), lengths = fp8_scope(2, 0), torch.tensor([20, 32], dtype=torch.int32)
    visible = (indices >= 0) & (torch.arange(32) < lengths[:, None, None])
    settings = dict(indices=indices, topk_length=lengths, attn_sink=sinks, is_fp8_kvcache=True, softmax_scale=0.05)
    if extra:
        more_cache, more_keys, more = fp8_scope(2, 1)
        settings |= dict(extra_k_cache=more_cache, extra_indices_in_kvcache=more, extra_topk_length=lengths.flip(0))
        keys = torch.cat([keys, more_keys], 2)
        visible = torch.cat([visible, (more >= 0) & (torch.arange(32) < lengths.flip(0)[:, None, None])], 2)
    out, lse = decode(runner, q, cache, **settings)
    right, _, right_lse = attend(q, keys, visible, 0.05, sinks)
    assert cache.shape[-1] == 656
    assert_results(out, lse.mT, right, right_lse)


def test_sparse_prefill(runner):
    q, kv, sinks = torch.randn(4, HEADS, WIDTH).bfloat16(), torch.randn(50, 1, WIDTH).bfloat16(), torch.randn(HEADS)
    indices, lengths = torch.randint(-3, 60, (4, 1, 32), dtype=torch.int32), torch.tensor([32, 0, 7, 20]).int()
    out, largest, lse = call(runner, flash_mla.flash_mla_sparse_fwd, q, kv, indices, 0.3, VALUES, sinks, lengths)
    listed = indices[:, 0].long()
    visible = (listed >= 0) & (listed < 50) & (torch.arange(32) < lengths[:, None])
    right, right_largest, right_lse = attend(q, kv[listed.clamp(0, 49), 0], visible, 0.3, sinks)
    assert_results(out, lse, right, right_lse)
    torch.testing.assert_close(largest, right_largest.float(), atol=1e-6, rtol=1e-5)


def test_the_largest_logit_comes_from_the_one_pass_and_is_exact_among_ties(runner):
    q, kv = torch.randn(2, HEADS, WIDTH).bfloat16(), torch.randn(3, 1, WIDTH).bfloat16()
    given = q, kv, torch.randint(3, (2, 1, 700)), 1e-4
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out, largest, lse = call(runner, flash_mla.flash_mla_sparse_fwd, *given)
    assert [event.name for event in profile.events()].count("latentc::sparse_attention") == 1
    right = (1e-4 * q.double() @ kv[:, 0].double().T).amax(-1)
    torch.testing.assert_close(largest.double(), right, atol=1e-7, rtol=0)
    without = flash_mla.flash_mla_sparse_fwd(*given, max_logits=False)
    assert without[1] is None
    assert_results(out, lse, without[0].double(), without[2].double())


def test_several_key_heads(runner):
    lengths, table, sinks = torch.tensor([70, 3]).int(), cases.block_table(2, 128, 64), torch.randn(6)
    q, keys = torch.randn(2, 1, 6, WIDTH).bfloat16(), torch.randn(2, 128, 3, WIDTH).bfloat16()
    cache = cases.poisoned_cache(keys, lengths.tolist(), 128, table, 64)
    out, lse = decode(runner, q, cache, table, lengths, attn_sink=sinks)
    visible = torch.arange(128) < lengths[:, None, None]
    right, _, right_lse = attend(q.view(2, 3, 2, WIDTH), keys.transpose(1, 2), visible, WIDTH**-0.5, sinks.view(3, 2))
    assert_results(out, lse.mT, right.view(out.shape), right_lse.view(2, 1, 6))


def test_results_go_into_out_and_batch_invariance_reaches_the_op(monkeypatch):
    q, cache, one = torch.randn(1, 2, HEADS, WIDTH), torch.randn(1, 8, 1, WIDTH), torch.ones(1, dtype=torch.int32)
    given, seen = (q, cache, 0 * one[None], 5 * one, VALUES, flash_mla.get_mla_metadata()[0]), []
    want, out = flash_mla.flash_mla_with_kvcache(*given)[0], torch.empty(1, 2, HEADS, VALUES)
    monkeypatch.setattr(MlaAttention, "check_values", lambda op: seen.append(op.batch_invariant))
    assert flash_mla.flash_mla_with_kvcache(*given, out=out, enable_batch_invariant=True)[0] is out
    assert torch.equal(out, want) and seen == [True]
    given, strided = (q[0], cache[0], torch.randint(8, (2, 1, 4)), 0.3), torch.empty(2, 8, VALUES)[:, :HEADS]
    assert flash_mla.flash_mla_sparse_fwd(*given, out=strided)[0] is strided
    assert torch.equal(strided, flash_mla.flash_mla_sparse_fwd(*given)[0])
    with pytest.raises(ValueError, match="out is a keyword"):
        flash_mla.flash_mla_sparse_fwd(*given, VALUES, None, None, strided)


@pytest.mark.parametrize("cache_format", ["fp8_page_v4", "fp8_row_ue8m0"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_window_and_a_selection_in_deepseek_v4s_layouts(runner, cache_format):
    def scope(blocks, block_size):
        pages, rows = cases.pack_with_exponents(torch.randn(blocks, block_size, VALUES).bfloat16(), cache_format)
        # FlashMLA pads a block to a multiple of 576 bytes.
        padded = torch.nn.functional.pad(pages.flatten(1), (0, -pages[0].numel() % 576), value=255)
        indices = torch.randint(-1, blocks * block_size, (2, 1, 16), dtype=torch.int32)
        cache = padded[:, : pages[0].numel()].view(blocks, block_size, 1, -1).view(torch.float8_e4m3fn)
        return cache, indices, rows.flatten(0, 1)[indices.long()]

    q, sinks = torch.randn(2, 1, HEADS, VALUES).bfloat16(), torch.randn(HEADS)
    (cache, indices, keys), (more_cache, more, more_keys) = scope(3, 16), scope(9, 2)
    settings = dict(extra_k_cache=more_cache, extra_indices_in_kvcache=more, attn_sink=sinks, is_fp8_kvcache=True)
    named = {"fp8_page_v4": {}}.get(cache_format, dict(cache_format=cache_format))
    out, lse = decode(runner, q, cache, indices=indices, **settings, **named)
    right, _, right_lse = attend(
        q, torch.cat([keys, more_keys], 2), torch.cat([indices, more], 2) >= 0, 512**-0.5, sinks
    )
    assert cache.shape[-1] == {"fp8_page_v4": 584, "fp8_row_ue8m0": 528}[cache_format]
    assert_results(out, lse.mT, right, right_lse)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("first", ["fp8_row_ue8m0", "fp4_row"])
def test_4_bit_rows_are_known_by_their_length_and_give_away_the_rows_beside_them(runner, first):
    q, rows = torch.randn(2, 1, HEADS, VALUES).bfloat16(), torch.randn(2, 3, 5, VALUES).bfloat16()
    cache, keys = cases.pack_as(rows[0], first)
    (extra, more_keys), (indices, more) = cases.pack_fp4_rows(rows[1]), torch.randint(-1, 15, (2, 2, 1, 8))
    settings = dict(extra_k_cache=extra[:, :, None], extra_indices_in_kvcache=more, is_fp8_kvcache=True)
    out, lse = decode(runner, q, cache[:, :, None], indices=indices, **settings)
    keys = torch.cat([keys.flatten(0, 1)[indices], more_keys.flatten(0, 1)[more]], 2)
    right, _, right_lse = attend(q, keys, torch.cat([indices, more], 2) >= 0, VALUES**-0.5)
    assert extra.shape[-1] == 288
    assert_results(out, lse.mT, right, right_lse)


def test_positional_arguments_are_in_flash_mlas_order():
    def positional(function):
        return " ".join(n for n, p in inspect.signature(function).parameters.items() if p.kind != p.KEYWORD_ONLY)

    assert positional(flash_mla.flash_mla_with_kvcache) == (
        "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits softmax_scale causal "
        "is_fp8_kvcache indices attn_sink extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length "
        "out enable_batch_invariant"
    )
    assert positional(flash_mla.flash_mla_sparse_fwd) == "q kv indices sm_scale d_v attn_sink topk_length indexer_topk"


def test_what_is_not_supported_is_refused_by_name():
    one, indices = torch.ones(1, dtype=torch.int32), torch.zeros(1, 1, 4, dtype=torch.int32)
    good = dict(
        q=torch.zeros(1, 1, HEADS, WIDTH), k_cache=torch.zeros(2, 64, 1, WIDTH), block_table=one[None],
        cache_seqlens=one, head_dim_v=VALUES, tile_scheduler_metadata=flash_mla.get_mla_metadata()[0],
    )  # fmt: skip
    for name, wrong, others in [
        ("num_splits", one, {}),
        ("tile_scheduler_metadata", one, {}),
        ("k_cache", torch.zeros(2, 64, 3, WIDTH), {}),
        ("k_cache", torch.zeros(2, 64, 2, WIDTH), {"indices": indices}),
        ("out", torch.zeros(1, 1, HEADS, WIDTH), {}),
        ("k_cache", torch.zeros(2, 64, 1, 584, dtype=torch.uint8), {"indices": indices, "is_fp8_kvcache": True}),
        ("is_fp8_kvcache", True, {"k_cache": torch.zeros(2, 64, 1, 656, dtype=torch.uint8)}),
        ("head_dim_v", 640, {}),
        ("cache_format", "fp8_row", {}),
        ("cache_format", "fp8_page", {}),
        ("causal", True, {"indices": indices}),
        ("topk_length", one, {}),
        ("extra_topk_length", one, {"indices": indices}),
        ("extra_k_cache", good["k_cache"], {"indices": indices}),
        ("cache_seqlens", None, {}),
        ("cache_seqlens", one * 65, {}),
        ("cache_seqlens", one.float(), {}),
        ("block_table", 2 * one[None], {}),
        ("indices", indices.to("meta"), {}),
    ]:
        with pytest.raises(ValueError, match=name):
            flash_mla.flash_mla_with_kvcache(**good | others | {name: wrong})
    with pytest.raises(ValueError, match="indexer_topk"):
        flash_mla.flash_mla_sparse_fwd(good["q"][0], good["k_cache"][0], indices, 1.0, indexer_topk=512)


def rows_of_528_bytes(exponent_bytes):
    """The arguments of a sparse call without a rope part, and the rows that it selects if their scales are fp32."""
    packed, rows = cases.pack_fp8_rows(torch.randn(1, 4, VALUES), torch.zeros(1, 4, 2))
    packed = packed[..., :528].contiguous()
    if exponent_bytes:
        packed[..., VALUES:] = torch.randint(119, 122, (1, 4, 16))
    given = dict(
        q=torch.randn(1, 1, HEADS, VALUES).bfloat16(), k_cache=packed[:, :, None], block_table=None, cache_seqlens=None,
        head_dim_v=VALUES, tile_scheduler_metadata=flash_mla.get_mla_metadata()[0], is_fp8_kvcache=True,
        indices=torch.tensor([[[1, 3]]]),
    )  # fmt: skip
    return given, rows[:, None, [1, 3]]


@pytest.mark.filterwarnings("error")
def test_ambiguous_rows_keep_their_meaning_and_warn_unless_they_are_named():
    given, keys = rows_of_528_bytes(exponent_bytes=False)
    out, lse = flash_mla.flash_mla_with_kvcache(**given, cache_format="fp8_row")
    right, _, right_lse = attend(given["q"], keys, torch.ones(1, 1, 2, dtype=torch.bool), VALUES**-0.5)
    assert_results(out, lse.mT, right, right_lse)
    compiled = torch.compile(flash_mla.flash_mla_with_kvcache, backend="eager", fullgraph=True)
    for function in (flash_mla.flash_mla_with_kvcache, compiled):
        with pytest.warns(UserWarning, match='V4.1.*Pass cache_format="fp8_row"'):
            assert torch.equal(function(**given)[0], out)


def test_deepseek_v41_rows_are_refused_unless_they_are_named():
    given, _ = rows_of_528_bytes(exponent_bytes=True)
    with pytest.warns(UserWarning, match="528-byte"), pytest.raises(ValueError, match=r"impossible.*'fp8_row_ue8m0'"):
        flash_mla.flash_mla_with_kvcache(**given)
    assert flash_mla.flash_mla_with_kvcache(**given, cache_format="fp8_row_ue8m0")[0].isfinite().all()

"""Rules of algebra that floats and integers do not obey, and that a rewrite therefore must not use."""

import itertools
import math
import sys

import pytest
import torch
import torch.nn.functional as F

import latentc
from latentc.ir import MlaAttention
from latentc.testing import Rewritten, check_rewrite
from tests.passes.programs import (
    LATENT,
    NOPE,
    ROPE,
    VALUE,
    B,
    H,
    Q,
    S,
    assert_declines,
    assert_matches,
    cases,
    causal,
    expand,
    operands,
    sdpa,
    spelt_out,
    split_heads,
)
from tests.passes.test_sparse import INDEXER, K, by_matmul, indexer_operands, products, true_at

GROUPED = {
    "a difference of tensors": lambda s, bias, keep: s + (bias + (torch.ones_like(keep) - keep) * -1e9),
    "a difference, negated": lambda s, bias, keep: s + bias - (keep - keep * keep) * 1e9,
    "large terms that cancel": lambda s, bias, keep: bias + ((s * 1e-9 + keep * 1e9) - keep * 1e9) + causal().log(),
    "beside a hiding mask": lambda s, bias, keep: s + (torch.where(causal(), bias, -math.inf) + (keep - keep) * 1e9),
    "16-bit biases in 32 bits": lambda s, bias, keep: s + (bias * 1e-2).bfloat16() + (keep * 300).bfloat16(),
    "a negated unsigned bias": lambda s, bias, keep: s + -(keep * 255).to(torch.uint8),
    "integer biases": lambda s, bias, keep: s + (keep * 100).to(torch.int8) + (bias * 9 + 90).to(torch.int8),
}


@pytest.mark.parametrize("change", cases(GROUPED, ["a difference of tensors", "16-bit biases in 32 bits"]))
def test_biases_are_summed_as_the_model_sums_them(change):
    def attend(bias, keep, *args):
        return spelt_out(lambda scores: change(scores, bias, keep))(*args)

    assert_matches(attend, torch.randn(H, Q, S), (torch.arange(S) >= 3).float(), *operands())


CANCELLING = {
    "the product itself": lambda s: (s - s) * 1e4 + s,
    "scaled by a tensor": lambda s: ((scaled := s / torch.tensor(3.0).exp()) - scaled) * 1e4 + scaled,
    "against a function of it": lambda s: (s.clamp(-1e3, 1e3) - s) * 1e4 + s.clamp(-1e3, 1e3),
}


@pytest.mark.parametrize("change", CANCELLING.values(), ids=CANCELLING)
def test_scores_that_may_cancel_are_not_taken_apart(change):
    assert_declines(spelt_out(change), *operands(), reason="computed from them")


def test_a_bias_may_take_its_shape_from_the_scores():
    assert_matches(spelt_out(lambda s: s + torch.ones_like(s).cumsum(-1) / 8), *operands())


def test_a_difference_of_projections_is_not_magnified_term_by_term():
    def attend(q, latent, rope, weight):
        twice = F.linear(latent, weight) + F.linear(latent, weight.flip(0))
        return F.scaled_dot_product_attention(q, *split_heads((twice - twice) * 1e4 + twice, rope))

    assert_declines(attend, *operands(), reason="not from a projection")


@pytest.mark.slow
def test_a_mask_that_is_rounded_to_the_attentions_dtype_stays_rounded():
    # In fp16 the first query's penalty is -inf, and the others' biases are all 4096.
    mask = torch.cat([torch.full((1, S), -1e9), 4096 + 1.9 * torch.rand(Q - 1, S)])
    args = [tensor.half() for tensor in operands()]
    assert_matches(lambda mask, *args: sdpa(*args, mask.half()), mask, *args, tolerance=4e-3)


CONSTANTS = {
    "a scale that rounds": lambda s: s * torch.full((S,), 1.3, dtype=torch.bfloat16),
    "a scale that is truncated": lambda s: s * torch.full((), 2.7, dtype=torch.int64),
    "a scale that becomes True": lambda s: s * torch.full((1,), 0.25, dtype=torch.bool),
    "a scale cast to an integer": lambda s: s / torch.tensor(2.7).int(),
    "a root in bf16": lambda s: s / torch.full((1,), 3.0, dtype=torch.bfloat16).sqrt(),
    "a condition that is truncated": lambda s: s.masked_fill(
        torch.logical_not(torch.full((Q, S), 0.5, dtype=torch.int32).tril()) & ~causal(), -math.inf
    ),
    "a condition that underflows": lambda s: s.masked_fill(
        torch.full((Q, S), 1e-9, dtype=torch.half).triu(1).bool(), -math.inf
    ),
    "a triangle of True": lambda s: s + torch.full((Q, S), -math.inf, dtype=torch.bool).triu(1),
    "True scattered as -inf": lambda s: (
        s + torch.full((Q, S), -math.inf, dtype=torch.bool).scatter(1, torch.arange(Q)[:, None], 0)
    ),
    "a bool filled with -inf": lambda s: s + causal().masked_fill(torch.arange(S) < 2, -math.inf),
    "a mark that is truncated": lambda s: s.masked_fill(
        ~torch.ones(Q, S, dtype=torch.int32).scatter(1, torch.arange(Q)[:, None], 0.5).bool(), -math.inf
    ),
}


@pytest.mark.parametrize("change", cases(CONSTANTS, ["a scale that rounds", "a bool filled with -inf"]))
def test_a_constant_is_what_its_dtype_makes_of_it(change):
    assert_matches(spelt_out(change), *operands())


def projected(project, scale=None):
    def attend(q, latent, rope, weight):
        return F.scaled_dot_product_attention(q, *split_heads(project(latent, weight), rope), scale=scale)

    return attend


def scored(score):
    def attend(q, latent, rope, weight):
        key, value = expand(latent, rope, weight)
        return score(q, key).softmax(-1).half() @ value

    return attend


def in_two_parts(q, key):
    return q[..., :NOPE] @ key[..., :NOPE].mT / 4096 + q[..., NOPE:] @ key[..., NOPE:].mT


def by_output(weight, scale):
    return torch.ones_like(weight[:, 0]).cumprod(0) * scale


# Each with what its queries, latents, rope keys and weights are multiplied by.
IN_RANGE = {
    "a latent scaled down": (projected(lambda x, w: F.linear(x / 8192, w)), (1 / 16, 8192, 1, 16)),
    "a latent scaled up": (projected(lambda x, w: F.linear(x * 2.0**15, w), 64.0), (1, 2**-15, 2**-9, 2**-9)),
    "outputs scaled up": (projected(lambda x, w: F.linear(x, w) * by_output(w, 4096), 2e-3), (100, 1, 1, 2**-12)),
    "outputs scaled down": (projected(lambda x, w: F.linear(x, w) * by_output(w, 2**-13), 1e3), (2e-4, 8, 1, 1024)),
    "an adapter": (projected(lambda x, w: F.linear(x / 8192, w) + F.linear(x / 8192, w / 2)), (1 / 32, 8192, 1, 16)),
    "projected in fp32": (
        projected(lambda x, w: F.linear(x.float(), w.float() * 2**-24).half(), 2e2),
        (1, 2**13, 1e-3, 2),
    ),
    "parts scaled apart": (scored(in_two_parts), (32, 8, 1 / 64, 1)),
    "scores scaled by a tensor": (
        scored(lambda q, key: q @ key.mT * (key[:, :1, :1, :1] * 0 + 64) / 256),
        (2**12, 2**-5, 2**-11, 2**-6),
    ),
    "queries scaled in fp32": (scored(lambda q, key: (q.float() * 1e6) @ key.float().mT * 2e-7), (1, 1, 1, 1)),
}


@pytest.mark.parametrize("case", cases(IN_RANGE, ["a latent scaled down", "parts scaled apart"]))
def test_scales_that_keep_fp16_in_range_still_do(case):
    function, sizes = case
    args = [(tensor * size).half() for tensor, size in zip(operands(), sizes, strict=True)]
    rewritten, want = Rewritten(function), function(*args).float()
    assert (rewritten(*args) - want).norm() < 0.01 * want.norm()
    assert rewritten.ops == {"mla_attention": 1}


@pytest.mark.slow
def test_the_kernels_read_an_fp16_cache_in_place_when_they_work_in_fp32():
    args = [tensor.half() for tensor in operands()]
    function = projected(lambda latent, weight: F.linear(latent / 2, weight))
    (call,) = assert_matches(function, *args, tolerance=4e-3, options={"kernels": "interpret"}).calls(MlaAttention)
    assert call["q"].meta["val"].dtype == torch.float32 and call["latent_cache"].op == "placeholder"


@pytest.mark.slow
def test_a_scale_that_keeps_fp32_in_range_stays_in_its_place():
    q, latent, rope, weight = operands()
    assert_matches(
        projected(lambda x, w: F.linear(x * 1e-36, w)), q / 1e4, latent * 1e36, rope, weight * 1e4, tolerance=0.02
    )


@pytest.mark.slow
def test_an_einsum_in_fp16_still_scales_first():
    def both(scale, rows, weight, *args):
        return torch.einsum("r,rc,cd->rd", scale, rows, weight), sdpa(*args)

    scale, rows, weight = torch.full((3,), 2.0**-10), torch.full((3, 8), 1024.0), torch.full((8, 5), 64.0)
    with torch.backends.opt_einsum.flags(enabled=False):
        assert_matches(both, scale.half(), rows.half(), weight.half(), *operands())


DEVICE = "cpu"


def key(dtype=torch.int64):
    return torch.arange(S, dtype=dtype, device=DEVICE)


def query(dtype=torch.int64):
    return torch.arange(S - Q, S, dtype=dtype, device=DEVICE)[:, None]


COMPARED = {
    "distance at most": lambda n: key() - query() <= n,
    "distance above": lambda n: query() - key() > n,
    "distance at least": lambda n: ~(key() - query() < n),
    "key plus, above": lambda n: key() + n >= query(),
    "key plus, below": lambda n: key() + n < query(),
    "less the key, below": lambda n: n - key() <= query(),
    "less the key, above": lambda n: query() < n - key(),
    "int32 keys": lambda n: key(torch.int32) <= n,
    "int32 sums": lambda n: key(torch.int32) + n.int() > query(torch.int32),
    "int32 limits": lambda n: key() - 1 < n.int() + query(torch.int32),
    "unsigned distances": lambda n: query(torch.uint8) - key(torch.uint8) <= n.to(torch.uint8),
    "float limits": lambda n: key() < n / 2,
}
EXTREMES = [edge + step for edge in (2**31, -(2**31), 0) for step in (-2, -1, 0, 5)]
EXTREMES += [sys.maxsize - step for step in (0, 1, 4, S - 1, S)] + [-sys.maxsize + step for step in (-1, 0, 4, S)]


@pytest.mark.parametrize("visible", cases(COMPARED, ["distance at most", "key plus, below", "int32 keys"]))
def test_bounds_hold_for_every_integer(visible):
    def attend(limit, *args):
        return sdpa(*args, visible(limit).expand(Q, S))

    rewritten, args = Rewritten(attend), operands()
    for limit in map(torch.tensor, EXTREMES):
        torch.testing.assert_close(rewritten(limit, *args), attend(limit, *args), atol=1e-4, rtol=0, msg=str(limit))
    assert [report.ops for report in rewritten.reports] == [{"mla_attention": 1}]


FIXED_LIMITS = {
    "maxsize": lambda: key() - query() <= sys.maxsize,
    "minus maxsize": lambda: query() - key() >= -sys.maxsize,
    "a sum that wraps": lambda: key() + (sys.maxsize - 4) > query(),
    "an int32 sum that wraps": lambda: (key(torch.int32) + (2**31 - 5)).long() > query(),
    "a far diagonal": lambda: torch.ones(Q, S, dtype=torch.bool).tril(2**62),
}


@pytest.mark.parametrize("visible", cases(FIXED_LIMITS, ["maxsize"]))
def test_bounds_hold_for_huge_constants(visible):
    assert_matches(lambda *args: sdpa(*args, visible()), *operands())


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_inductor_computes_extreme_bounds_and_fills_alike(device, monkeypatch):
    # A default device would not do: Dynamo then breaks the graph at `unflatten`, or ignores it in `arange`.
    monkeypatch.setitem(globals(), "DEVICE", device)

    def attend(limit, *args):
        masks = [COMPARED["distance at most"](limit), FIXED_LIMITS["maxsize"](), FIXED_LIMITS["minus maxsize"]()]
        filled = spelt_out(lambda scores: scores.masked_fill(key() < 2 * query() - 6, -1e9))
        scaled = projected(lambda latent, weight: F.linear(latent / 2, weight))
        return [sdpa(*args, mask) for mask in masks], filled(*args), scaled(*(x.half() for x in args)).float()

    with latentc.record() as reports:
        compiled, args = torch.compile(attend, backend="latentc"), [each.to(device) for each in operands()]
        for limit in (torch.tensor(each, device=device) for each in (0, 2**31, sys.maxsize)):
            torch.testing.assert_close(compiled(limit, *args), attend(limit, *args), atol=1e-2, rtol=0)
    assert [report.ops for report in reports] == [{"mla_attention": 5}]


def factored(q, latent, rope, down, up, weight, side):
    low_rank, whole = split_heads(F.linear(F.linear(latent, down), up), rope), expand(latent, rope, weight)
    return F.scaled_dot_product_attention(q, *((low_rank[0], whole[1]) if side == "keys" else (whole[0], low_rank[1])))


@pytest.mark.parametrize(
    ("side", "rank"),
    [("keys", 1), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("keys", 2), ("values", 1)])],
)
def test_both_factors_of_a_projection_count(side, rank):
    q, latent, rope, weight = operands()
    down, up = torch.randn(rank, LATENT) / 6, torch.randn(H * (NOPE + VALUE), rank)
    rewritten = check_rewrite(factored, q, latent, rope, down, up, weight, side)
    assert side == "values" or rewritten.ops == {"mla_attention": 1}


def with_everything(q, latent, rope, weight, down, up, gain, bias):
    """An adapter, scales on the outputs and on the scores, a bias and a mask, at any sizes."""
    heads, nope = q.shape[1], q.shape[-1] - rope.shape[-1]
    both = (F.linear(latent * 0.5, weight) + F.linear(F.linear(latent, down), up)) * up[:, 0]
    both = both.unflatten(-1, (heads, -1)).transpose(1, 2)
    key = torch.cat([both[..., :nope], rope[:, None].expand(-1, heads, -1, -1)], -1)
    scores = (q @ key.mT * gain + bias).masked_fill(bias > 0.5, -1e3)
    sink = gain[0, :, :1].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sink], -1).softmax(-1)[..., :-1] @ both[..., nope:]


SIZES = dict(batch=B, heads=H, queries=Q, keys=5, latent=7, nope=6, rope=ROPE, value=9, rank=2)


@pytest.mark.slow
@pytest.mark.parametrize("ones", list(itertools.combinations_with_replacement(SIZES, 2)), ids="-".join)
def test_no_factor_is_lost_at_size_one(ones):
    batch, heads, queries, keys, latent, nope, rope, value, rank = (SIZES | dict.fromkeys(ones, 1)).values()
    outputs = heads * (nope + value)
    shapes = [(batch, heads, queries, nope + rope), (batch, keys, latent), (batch, keys, rope), (outputs, latent)]
    shapes += [(rank, latent), (outputs, rank), (batch, heads, queries, 1), (batch, heads, queries, keys)]
    rewritten = check_rewrite(with_everything, *(torch.randn(shape) * 0.7 for shape in shapes))
    assert not any(report.failure for report in rewritten.reports)
    assert rewritten.ops or {"value", "latent", "nope"} & set(ones), rewritten.declined


RANKINGS = {
    "a difference of tensors": lambda q, keys, w: (
        by_matmul(q, keys, w) + (keys[:, None, :, 0] + (keys[:, None, :, 1] - keys[:, None, :, 1]) * 1e9)
    ),
    "a scale that is truncated": lambda q, keys, w: by_matmul(q, keys, w) * torch.full((), -1.9, dtype=torch.int32),
    "a sum of integers": lambda q, keys, w: (
        products(q, keys).relu().sum(2, dtype=torch.int32) * w[..., :1] + torch.arange(S) * 1e-2
    ),
    "in fp64": lambda q, keys, w: by_matmul(q.double(), keys.double(), w.double()) + torch.full((S,), 1e9).double(),
}


@pytest.mark.parametrize("score", cases(RANKINGS))
def test_an_indexer_scores_as_the_model_does(score):
    rewritten = check_rewrite(lambda *args: score(*args).topk(K), *indexer_operands())
    assert rewritten.ops == ({} if score is RANKINGS["a sum of integers"] else INDEXER)


@pytest.mark.slow
def test_a_mask_that_changes_after_the_indexer_keeps_the_keys_that_filled_up():
    def layer(visible, q, keys, weights, *attention):
        selected = true_at(by_matmul(q, keys, weights).masked_fill(~visible, -math.inf).topk(S).indices)
        visible.fill_(True)
        return sdpa(*attention, selected & visible)

    check_rewrite(layer, causal().clone(), *indexer_operands(), *operands())

"""A softmax that is spelt out lowers with any guard that changes nothing, and with a sink in its denominator."""

import math

import pytest
import torch

from latentc.testing import check_rewrite
from tests.passes.programs import SCALE, B, H, Q, S, assert_matches, cases, expand, operands

INF = math.inf


def attention(weigh):
    def attend(q, latent, rope, weight, visible, sinks):
        key, value = expand(latent, rope, weight)
        return weigh((q @ key.mT * SCALE).masked_fill(~visible, -INF), value, visible, sinks[:, None, None])

    return attend


def arguments(blind):
    visible = torch.rand(B, 1, Q, S) > 0.4
    visible[..., 0] = True
    visible[0, 0, 1] &= not blind
    return *operands(), visible, torch.randn(H)


def spelt(top=lambda top, sinks: top, total=lambda total, top, sinks: total, late=False, again=False):
    def weigh(scores, value, visible, sinks):
        shift = top(scores.amax(-1, keepdim=True), sinks)
        powers = (scores - shift).exp()
        powers = powers.masked_fill(~visible, 0) if again else powers
        divisor = total(powers.sum(-1, keepdim=True), shift, sinks)
        return powers @ value / divisor if late else powers / divisor @ value

    return weigh


def floored(top, sinks):
    return top.clamp_min(-1e30)


def finite(top, sinks):
    return top.masked_fill(top == -INF, 0)


def with_sink(total, top, sinks):
    return total + (sinks - top).exp()


def by_reciprocal(scores, value, visible, sinks):
    powers = (scores - scores.max(-1).values[..., None]).exp_()
    return powers * (1 / powers.sum(-1).unsqueeze(-1)) @ value


def unshifted(scores, value, visible, sinks):
    return scores.exp() / (scores.exp().sum(-1, keepdim=True) + sinks.exp()) @ value


def plus_one(scores, value, visible, sinks):
    powers = scores.exp()
    return powers / (1 + powers.sum(-1, keepdim=True)) @ value


def by_logarithms(scores, value, visible, sinks):
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp() @ value


# Each of these gives zeros to a query that sees no key.
GUARDED = {
    "floor and clamp": spelt(floored, lambda total, *_: total.clamp_min(1e-20)),
    "finite and epsilon": spelt(finite, lambda total, *_: total + 1e-9, late=True),
    "isfinite and where": spelt(
        lambda top, _: torch.where(top.isfinite(), top, 0.0), lambda total, *_: torch.where(total > 0, total, 1.0)
    ),
    "nan_to_num and masked_fill": spelt(
        lambda top, _: top.nan_to_num(neginf=0).detach(), lambda total, *_: total.masked_fill(total == 0, 1)
    ),
    "zeroed again": spelt(total=lambda total, *_: total.clamp(min=torch.finfo(total.dtype).tiny), again=True),
    "sink": spelt(floored, with_sink),
    "sink after the values": spelt(floored, with_sink, late=True, again=True),
    "sink in the maximum": spelt(torch.maximum, with_sink),
    "sink, floor and clamp": spelt(floored, lambda *given: with_sink(*given).clamp_min(1e-30)),
    "sink and clamp": spelt(finite, lambda *given: with_sink(*given).clamp_min(1e-30)),
    "a sink of 0": spelt(lambda top, _: top.clamp_min(0), lambda total, top, _: total + (-top).exp()),
    "plus one": plus_one,
    "sink without a shift": unshifted,
    "logaddexp": by_logarithms,
    "nan_to_num afterwards": lambda scores, value, *_: scores.softmax(-1).nan_to_num() @ value,
    "where afterwards": lambda scores, value, visible, _: torch.where(visible, scores.softmax(-1), 0) @ value,
    "rows afterwards": lambda scores, value, visible, _: (
        scores.softmax(-1).masked_fill(~visible.any(-1, keepdim=True), 0) @ value
    ),
}
PLAIN = {
    "reciprocal": by_reciprocal,
    "epsilon": spelt(total=lambda total, *_: total + 1e-8),
    "identities": lambda scores, value, *_: ((scores + 0).softmax(-1) * 1 + 0.0) @ (value / 1 - torch.zeros(1)),
    "a constant added": lambda scores, value, *_: (scores + 2).softmax(-1) @ value,
}
# These look alike, and compute something else.
NEAR_MISSES = {
    "a large epsilon": spelt(total=lambda total, *_: total + 1e-2),
    "a clamp above 1": spelt(total=lambda total, *_: total.clamp_min(2.0)),
    "a floor that scores lie below": spelt(lambda top, _: top.clamp_min(9), lambda total, *_: total.clamp_min(0.5)),
    "a shift beyond the maximum": spelt(lambda top, _: top + 5, lambda total, *_: total.clamp_min(0.5)),
    "a sink that is not shifted": spelt(total=lambda total, top, sinks: total + sinks.exp()),
    "a sink that is subtracted": spelt(total=lambda total, top, sinks: total - (sinks - 5 - top).exp()),
    "a guard the wrong way round": spelt(total=lambda total, *_: torch.where(total == 0, total, 1.0)),
}


@pytest.mark.parametrize("weigh", cases(GUARDED, quick=["floor and clamp", "sink after the values"]))
def test_guards_and_sinks(weigh):
    assert_matches(attention(weigh), *arguments(blind=True))


@pytest.mark.parametrize("weigh", cases(GUARDED, quick=["finite and epsilon"]))
def test_they_keep_their_meaning_where_no_attention_is_lowered(weigh):
    *given, visible, sinks = arguments(blind=True)

    def beside_an_attention(q, latent, rope, weight, scores, value):
        lowered = attention(spelt())(q, latent, rope, weight, torch.ones(S, dtype=torch.bool), sinks)
        return lowered, weigh(scores.masked_fill(~visible, -INF), value, visible, sinks[:, None, None])

    rewritten = check_rewrite(beside_an_attention, *given, torch.randn(B, H, Q, S), torch.randn(B, H, S, 5))
    assert rewritten.ops == {"mla_attention": 1}


@pytest.mark.parametrize("weigh", cases(PLAIN, quick=["identities"]))
def test_other_spellings(weigh):
    assert_matches(attention(weigh), *arguments(blind=False))


@pytest.mark.parametrize("weigh", cases(NEAR_MISSES, quick=["a large epsilon"]))
def test_a_guard_that_changes_the_result_is_declined(weigh):
    rewritten = check_rewrite(attention(weigh), *arguments(blind=False))
    assert not rewritten.ops
    assert ["guard that changes" in declined.reason for declined in rewritten.declined] == [True]


def test_a_row_that_a_hidden_bias_spoils_is_cleared_as_in_eager():
    def attend(q, latent, rope, weight, bias):
        key, value = expand(latent, rope, weight)
        scores = q @ key.mT * SCALE + bias + torch.full((Q, S), -INF).triu(S - Q + 1)
        return scores.softmax(-1).nan_to_num() @ value

    bias = torch.randn(B, H, Q, S)
    bias[0, 1, 0, -1] = INF
    assert_matches(attend, *operands(), bias)


def test_powers_that_all_vanish_keep_the_nan_that_the_model_clears():
    def beside_an_attention(q, latent, rope, weight, logits):
        lowered = attention(spelt())(q, latent, rope, weight, torch.ones(S, dtype=torch.bool), torch.zeros(H))
        powers = logits.exp()
        return lowered, (powers / powers.sum(-1, keepdim=True)).nan_to_num()

    assert_matches(beside_an_attention, *operands(), torch.tensor([[-200.0, -201.0], [0.0, 1.0]]))

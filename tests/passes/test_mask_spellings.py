"""Masks that are applied, and selections that are built, by any kind of write."""

import math

import pytest
import torch
import torch.nn.functional as F

from latentc.testing import Rewritten, check_rewrite
from tests.passes.programs import (
    LATENT,
    NOPE,
    ROPE,
    SCALE,
    B,
    H,
    Q,
    S,
    assert_matches,
    cases,
    causal,
    expand,
    operands,
    spelt_out,
)  # fmt: skip

INF, K = math.inf, 4
SPARSE = {"sparse_attention": 1}


def assigned(where, fill=-INF):
    def change(scores):
        scores[where()] = fill
        return scores

    return change


def in_place(write):
    def change(scores):
        write(scores)
        return scores

    return change


def added_to_a_slice(scores):
    scores[..., -Q:] += torch.full((Q, Q), -INF).triu(1)
    return scores


WRITES = {
    "by a mask of keys": assigned(lambda: (..., ~causal())),
    "by a whole mask": assigned(lambda: ~causal().expand(B, H, Q, S)),
    "by a mask of queries and a finite fill": assigned(lambda: (slice(None), slice(None), ~causal()), -1e4),
    "to a slice": assigned(lambda: (..., slice(7, None))),
    "to one key": assigned(lambda: (..., 2)),
    "to a block": assigned(lambda: (0, slice(1, 3), slice(None), slice(2, 5))),
    "by indices": assigned(lambda: (..., torch.tensor([1, -2]))),
    "index_fill_": in_place(lambda scores: scores.index_fill_(-1, torch.arange(2, 5), -INF)),
    "masked_fill_ of a slice": in_place(lambda scores: scores[..., -Q:].masked_fill_(~causal(Q, Q), -INF)),
    "masked_fill_ of a view": in_place(lambda scores: scores.view(B * H, Q, S).masked_fill_(~causal(), -INF)),
    "added to a slice": added_to_a_slice,
}


@pytest.mark.parametrize("change", cases(WRITES, quick=["by a mask of keys", "to a slice", "added to a slice"]))
def test_scores_masked_by_a_write(change):
    assert_matches(spelt_out(change), *operands())


def test_a_slice_that_is_read_afterwards_sees_the_write():
    def attend(q, latent, rope, weight):
        key, value = expand(latent, rope, weight)
        scores = q @ key.mT
        tail = scores[..., 5:]
        scores[..., 7:] = -1e4
        return scores.softmax(-1) @ value, tail + 1, spelt_out()(q, latent, rope, weight)

    assert check_rewrite(attend, *operands()).ops == {"mla_attention": 1}


def test_a_write_through_a_view_of_another_type_changes_bits():
    def double(scores):
        scores.view(torch.int32).add_(1 << 23)
        return scores

    def attend(*args):
        return spelt_out(double)(*args), spelt_out()(*args)

    assert check_rewrite(attend, *operands()).ops == {"mla_attention": 1}


def selecting(make_mask):
    def attend(q, latent, rope, weight, picks):
        key, value = expand(latent, rope, weight)
        return F.scaled_dot_product_attention(q, key, value, make_mask(picks)[:, None], scale=SCALE)

    return attend


def picks_with(padding):
    """Key 0 is among the picks of some queries only, and one key is picked twice."""
    picks = torch.rand(B, Q, S).argsort(-1)[..., :K].clone()
    picks[0, 0, :2] = 0
    picks[1, :, :K] = torch.arange(1, K + 1)
    if padding:
        picks[..., -1] = -1
    return picks


def by_assignment(background, foreground, spare=0):
    def make_mask(picks):
        mask = torch.full((B, Q, S + spare), background)
        mask[torch.arange(B)[:, None, None], torch.arange(Q)[:, None], picks] = foreground
        return mask[..., :S]

    return make_mask


def through_a_view(picks):
    mask = torch.zeros(B, Q, S, dtype=torch.bool)
    mask.view(B * Q, S).scatter_(1, picks.flatten(0, 1), True)
    return mask


def reduced(background, values, reduction, **settings):
    def make_mask(picks):
        mask = torch.full((B, Q, S), background)
        return mask.scatter_reduce_(-1, picks.clamp(min=0), values(picks >= 0), reduction, **settings)

    return make_mask


SELECTIONS = {
    "assignment of True": by_assignment(False, True),
    "assignment of 0": by_assignment(-INF, 0),
    "assignment with a spare column": by_assignment(False, True, spare=1),
    "amax": reduced(-INF, lambda valid: torch.where(valid, 0.0, -INF), "amax"),
    "amax alone": reduced(
        -INF, lambda valid: torch.zeros(valid.shape).masked_fill(~valid, -INF), "amax", include_self=False
    ),
    "amin": lambda picks: reduced(1, lambda valid: (~valid).long(), "amin")(picks) == 0,
    "sum": lambda picks: reduced(0.0, lambda valid: valid.float(), "sum")(picks) > 0,
    "comparison": lambda picks: (picks[..., None] == torch.arange(S)).any(-2),
}
WITHOUT_PADDING = {
    "a view": through_a_view,
    "one_hot": lambda picks: F.one_hot(picks, S).sum(-2).bool(),
    "index_fill": lambda picks: torch.zeros(B, Q, S, dtype=torch.bool).index_fill(-1, picks[0, 0], True),
}


@pytest.mark.parametrize("make_mask", cases(SELECTIONS, quick=["assignment of 0", "amax"]))
def test_selections_with_padding(make_mask):
    assert_matches(selecting(make_mask), *operands(), picks_with(padding=True), ops=SPARSE)


@pytest.mark.parametrize("make_mask", cases(WITHOUT_PADDING, quick=["a view"]))
def test_selections(make_mask):
    assert_matches(selecting(make_mask), *operands(), picks_with(padding=False), ops=SPARSE)


@pytest.mark.parametrize(
    "make_mask", cases({"assignment": SELECTIONS["assignment of 0"], **WITHOUT_PADDING}, ["one_hot"])
)
def test_a_pick_out_of_range_still_raises(make_mask):
    picks = picks_with(padding=False)
    picks[0, 0, 1] = S
    with pytest.raises((IndexError, RuntimeError, ValueError), match=str(S)):
        Rewritten(selecting(make_mask))(*operands(), picks)


def first_queries_only(picks):
    return torch.zeros(B, Q, S, dtype=torch.bool).scatter(-1, picks[:, :2], True) | (torch.arange(S) == 3)


STAYING_MASKS = {
    "flags that overwrite each other": lambda picks: torch.zeros(B, Q, S, dtype=torch.bool).scatter(
        -1, picks.clamp(min=0), picks >= 0
    ),
    "biases": reduced(-INF, lambda valid: torch.where(valid, 1.0, -1.0), "amax"),
    "fewer rows of indices": lambda picks: first_queries_only(picks.clamp(min=0)),
}


@pytest.mark.parametrize("make_mask", cases(STAYING_MASKS, quick=["biases"]))
def test_a_selection_that_stays_a_mask_is_named(make_mask):
    rewritten = check_rewrite(selecting(make_mask), *operands(), picks_with(padding=True))
    assert rewritten.ops == {"mla_attention": 1}
    assert ["one scatter of a constant" in declined.reason for declined in rewritten.declined] == [True]


def test_equal_lengths_under_different_symbols():
    def attend(q, latent, picks):
        seen = torch.zeros(B, q.shape[1], S, dtype=torch.bool).scatter_(-1, picks, True)
        scores = torch.einsum("bqhc,bsc->bqhs", q, latent).masked_fill(~seen[:, :, None], -INF)
        return torch.einsum("bqhs,bsc->bqhc", scores.softmax(-1), latent[..., :-ROPE])

    compiled = Rewritten(attend)
    for queries, picking in (5, 5), (7, 7), (7, 6):
        given = torch.randn(B, queries, H, LATENT) / 4, torch.randn(B, S, LATENT), torch.randint(S, (B, picking, K))
        for tensor in given[::2]:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        torch.testing.assert_close(compiled(*given)[:, :picking], attend(*given)[:, :picking], atol=1e-4, rtol=1e-4)
    assert [dict(report.ops) for report in compiled.reports] == [SPARSE, {"mla_attention": 1}]
    assert [declined.what for declined in compiled.declined] == ["selection"]


@pytest.mark.parametrize(("value", "before", "after"), [(20, 0, 0), (5, 3, 2), (NOPE, 7, 0)])
@pytest.mark.quick("20-0-0")
def test_one_matrix_for_all_keys_and_then_all_values(value, before, after):
    def attend(q, latent, rope, weight):
        _, nope, values, _ = F.linear(latent, weight).split([before, H * NOPE, H * value, after], -1)
        key = torch.cat([nope.view(B, S, H, -1), rope[:, :, None].expand(-1, -1, H, -1)], -1)
        return F.scaled_dot_product_attention(q, key.transpose(1, 2), values.view(B, S, H, -1).transpose(1, 2))

    assert_matches(attend, *operands()[:3], torch.randn(before + H * (NOPE + value) + after, LATENT) / 6)

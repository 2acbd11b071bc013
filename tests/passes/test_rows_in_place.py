"""Keys that are joined from parts, or gathered by each query, are read where they lie."""

import math

import pytest
import torch

from latentc.ir import SparseAttention
from latentc.testing import check_rewrite
from tests.passes.programs import LATENT, B, H, Q, S, assert_matches, cases

WINDOW, K = 5, 4


def attend(q, rows, mask, sinks):
    """`rows` and `mask` have an axis of queries."""
    scores = torch.einsum("bqhc,bqkc->bqhk", q, rows) * 0.2 + mask[:, :, None]
    weights = torch.cat([scores, sinks[:, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("bqhk,bqkc->bqhc", weights, rows)


def hiding(hidden):
    return torch.where(hidden, -math.inf, 0.0)


def joined(q, window, compressed, window_mask, picks, sinks):
    selection = torch.full((B, Q, S), -math.inf).scatter(-1, picks, 0)
    return attend(q, torch.cat([window, compressed], 1)[:, None], torch.cat([window_mask, selection], -1), sinks)


def parts():
    window_mask = torch.randn(B, Q, WINDOW)
    window_mask[0, 0], window_mask[1, 1] = -math.inf, -1e9
    rows = torch.randn(B, WINDOW, LATENT), torch.randn(B, S, LATENT)
    return torch.randn(B, Q, H, LATENT), *rows, window_mask, torch.randint(S, (B, Q, K)), torch.randn(H)


def test_a_window_beside_selected_rows():
    rewritten = assert_matches(joined, *parts(), ops={"mla_attention": 1, "sparse_attention": 1})
    assert not {"cat", "scatter"} & rewritten.aten_ops.keys()


def test_parts_stay_joined_if_each_has_a_bias():
    def biased(q, window, compressed, window_mask, other_mask):
        rows, mask = torch.cat([window, compressed], 1), torch.cat([window_mask, other_mask], -1)
        return torch.einsum(
            "bqhk,bkc->bqhc", (torch.einsum("bqhc,bkc->bqhk", q, rows) + mask[:, :, None]).softmax(-1), rows
        )

    assert_matches(biased, *parts()[:3], torch.zeros(B, Q, WINDOW), torch.randn(B, Q, S))


GATHERS = {
    "indexing": lambda rows, picks: rows[torch.arange(len(rows))[:, None, None], picks],
    "gather": lambda rows, picks: rows.gather(1, picks.flatten(1)[..., None].expand(-1, -1, LATENT)).unflatten(
        1, (-1, K)
    ),
    "gather of a repeated cache": lambda rows, picks: torch.gather(
        rows[:, None].expand(-1, picks.shape[1], -1, -1), 2, picks[..., None].expand(-1, -1, -1, LATENT)
    ),
}


@pytest.mark.parametrize("gather", cases(GATHERS, quick=["indexing"]))
@pytest.mark.parametrize("kernels", ["interpret", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("batch", "queries"), [(B, Q), pytest.param(1, 1, marks=pytest.mark.slow)])
def test_a_row_that_is_gathered_twice_counts_twice(gather, kernels, batch, queries):
    def gathered(q, rows, picks, sinks):
        return attend(q, gather(rows, picks.clamp(min=0)), hiding(picks < 0), sinks)

    picks = torch.randint(-1, S, (batch, queries, K))
    picks[0, 0] = torch.tensor([3, 3, -1, 5])
    given = torch.randn(batch, queries, H, LATENT), torch.randn(batch, S, LATENT), picks, torch.randn(H)
    rewritten = check_rewrite(gathered, *given, options={"kernels": kernels})
    assert [call["latent_cache"].op for call in rewritten.calls(SparseAttention)] == ["placeholder"]
    picks[0, 0, 0] = S
    with pytest.raises((IndexError, RuntimeError, ValueError), match=str(S)):
        rewritten(*given)

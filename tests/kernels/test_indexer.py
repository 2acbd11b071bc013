"""Indexer scores against a float64 oracle, and the selection against a sort."""

import dataclasses
import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from latentc.ir import IndexerTopk
from latentc.kernels.specs import Schedule
from latentc.lowering import indexer, indexer_hopper, indexer_schedules, operands
from tests.cases import assert_selection, indexer_case

BF16 = torch.bfloat16
CASES = {
    "decode": {},
    "bf16": dict(dtype=BF16, page_size=64, heads=64, width=128),
    "fp16, contiguous": dict(dtype=torch.float16, page_size=None),
    "prefill": dict(queries=21, lengths=(21, 300), dtype=BF16, page_size=None),
    "ragged": dict(queries=[1, 0, 9, 3], lengths=(37, 9, 300, 3), dtype=BF16),
    "odd sizes": dict(heads=5, width=24, page_size=48, k=13, queries=3),
    "more than fit": dict(k=320),
    "left padding": dict(left_pad=30, queries=2),
    "bool mask": dict(mask="holes", queries=3),
    "additive mask": dict(mask="additive", queries=3),
    "8-bit keys": dict(fp8=True, dtype=BF16, width=128, page_size=64),
    "8-bit keys and queries": dict(fp8=True, fp8_query=True, width=128, heads=64, page_size=64),
    "scales apart": dict(scaled=True, fp8_query=True, width=128, page_size=None, queries=2),
    "scales apart, paged": dict(scaled=True, dtype=BF16, page_size=48),
    "8-bit prefill": dict(fp8=True, fp8_query=True, width=128, page_size=None, queries=9),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_oracle(runner, case):
    op, scores = indexer_case(**case)
    # Hopper's FP8 products accumulate in about 13 bits.
    assert_selection(runner(op), scores, op.k, 1e-3 if case.get("fp8_query") and runner.kernels == "triton" else 1e-5)


def selecting_from(scores, k, **arguments):
    """An op whose scores are exactly `scores` `[queries, keys]`, given as a bias on products of 0."""
    queries, keys = scores.shape
    return IndexerTopk(
        q=torch.zeros(1, queries, 1, 16), weights=torch.ones(1, queries, 1), key_cache=torch.zeros(1, keys, 16),
        k=k, mask=scores[None, :, None], **arguments,
    )  # fmt: skip


def by_sorting(row, k):
    ranked = sorted(range(len(row)), key=lambda i: (not math.isnan(row[i]), 0 if math.isnan(row[i]) else -row[i], i))
    return sorted(ranked[:k]) + [-1] * (k - len(row))


@pytest.fixture(params=["spread", "in rounds"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(indexer, "_spreads", lambda op: request.param == "spread")
    monkeypatch.setattr(indexer_hopper, "select", lambda *_: False)


@pytest.fixture
def small_chunks(either_way, monkeypatch):
    for name in ("TOPK", "SAMPLE", "BAND", "WINNERS"):
        monkeypatch.setattr(indexer_schedules, name, Schedule(rows=32, keys=128, warps=1))


_SCORES = st.one_of(
    st.sampled_from([0.0, -0.0, 1.0, 1.0000001, -1.0, math.inf, math.nan]),
    st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False),
)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    pool=st.lists(_SCORES, min_size=1, max_size=60),
    keys=st.integers(1, 600),
    k=st.integers(1, 64),
    seed=st.integers(0, 99),
)
@pytest.mark.quick("reference")
def test_selection_equals_a_stable_sort(runner, small_chunks, pool, keys, k, seed):
    row = torch.tensor(pool)[torch.randint(len(pool), (keys,), generator=torch.Generator().manual_seed(seed))]
    _, indices = runner(selecting_from(row[None], k))
    assert indices[0, 0].tolist() == by_sorting(row.tolist(), k)


@pytest.mark.parametrize(("crowd", "raised"), [(0.0, 1.0), (0.0, math.inf), (-0.0, 1.0), (-math.inf, -1.0)])
def test_masses_of_tied_scores(runner, either_way, crowd, raised):
    # One head weighs +1 and the other -1, so any score, -inf included, can come from the keys themselves.
    row = torch.full((5000,), crowd)
    winners = torch.randperm(5000)[:10]
    row[winners] = raised
    keys = torch.zeros(1, 5000, 16)
    keys[0, :, 0] = row.clamp(-1e30, 1e30)
    q = torch.zeros(1, 1, 2, 16)
    q[0, 0, :, 0] = torch.tensor([1e10, -1e10])
    _, indices = runner(IndexerTopk(q=q, weights=torch.tensor([[[1.0, -1.0]]]), key_cache=keys, k=2048))
    assert indices[0, 0].tolist() == by_sorting(row.tolist(), 2048)
    assert set(winners.tolist()) <= set(indices[0, 0].tolist())


@pytest.mark.quick("reference")
def test_rows_longer_than_one_chunk(runner, either_way):
    row = torch.randn(70_000).round(decimals=2)
    _, indices = runner(selecting_from(row[None], 2048))
    assert indices[0, 0].tolist() == by_sorting(row.tolist(), 2048)


@pytest.mark.parametrize("sampled", [100.0, -100.0, 0.0])
def test_a_sample_that_misleads_changes_nothing(runner, sampled):
    """Every fifth key is sampled. The band then lies too high, too low, or on more ties than it has room for."""
    row = torch.randn(5 * indexer_schedules.SAMPLE.keys) * sampled / 100
    row[::5] += sampled
    _, indices = runner(selecting_from(row[None], 2048))
    assert indices[0, 0].tolist() == by_sorting(row.tolist(), 2048)


@pytest.mark.quick("reference")
def test_ties_go_to_each_requests_own_lowest_keys_on_every_run(runner):
    op, _ = indexer_case(lengths=(40, 50), queries=[40, 50], dtype=BF16)
    op = dataclasses.replace(op, q=torch.zeros_like(op.q))
    for _ in range(100 if runner.kernels == "triton" else 1):
        _, indices = runner(op)
        assert indices[0, 39].tolist() == indices[0, 89].tolist() == list(range(8))


@pytest.mark.parametrize("k", [32, 33])
def test_the_last_tie_ends_or_starts_a_word_of_bits(runner, either_way, k):
    assert runner(selecting_from(torch.zeros(1, 70), k))[1][0, 0].tolist() == list(range(k))


def test_a_sequence_shorter_than_its_drafts(runner, either_way):
    op, _ = indexer_case(lengths=(0, 2), queries=4)
    assert (runner(op)[1] >= 0).sum(-1).tolist() == [[0, 0, 0, 0], [0, 0, 1, 2]]


@pytest.mark.smoke
def test_future_keys_are_never_picked(runner, either_way):
    rising = torch.arange(12.0).repeat(12, 1)
    causal = dict(key_end=torch.arange(1, 13)[None])
    _, indices = runner(selecting_from(rising, 4, **causal))
    assert indices[0, 1].tolist() == [0, 1, -1, -1]
    assert indices[0, 6].tolist() == [3, 4, 5, 6]
    rising[:, 11] = -5
    assert torch.equal(runner(selecting_from(rising, 4, **causal))[1][0, :11], indices[0, :11])


@pytest.mark.parametrize("queries", [12, [7, 20, 2]])
def test_cutting_work_to_the_scratch_budget_changes_nothing(runner, queries, monkeypatch):
    monkeypatch.setattr(operands, "SCRATCH_BYTES", 16_384)
    op, scores = indexer_case(queries=queries, dtype=BF16)
    assert_selection(runner(op), scores, op.k)

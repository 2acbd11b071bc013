"""An indexer's kernels for sm_90: its scores against a float64 oracle, and its selection against a sort."""

import dataclasses
import math
import re

import pytest
import torch

from latentc.ir import IndexerTopk
from latentc.ir.indexer import select_best
from latentc.kernels.hopper.topk import LIST_AT
from latentc.kernels.indexer_specs import HopperStepScoresSpec
from latentc.kernels.launchers import CrossCompiler
from latentc.kernels.targets import TARGETS
from latentc.lowering import indexer, indexer_hopper
from latentc.lowering.dispatch import run_with
from tests.cases import Runner, assert_selection, indexer_case
from tests.kernels.machine_code import disassemble
from tests.kernels.test_hopper import is_special, kernels_for, on_hopper  # noqa: F401

V32 = dict(heads=64, width=128, page_size=64, dtype=torch.bfloat16, k=2048, lengths=(37, 9000, 0, 2500))
EIGHT_BIT = dict(fp8=True, fp8_query=True, k=200, lengths=(1400, 37))
CASES = {
    "step, 8-bit": EIGHT_BIT,
    "step, contiguous": dict(page_size=None),
    "step, 8-bit, contiguous, 20 heads": EIGHT_BIT | dict(page_size=None, heads=20, lengths=(1301, 80)),
    "step, 32 heads, pages of 16, holes": dict(heads=32, page_size=16, mask="holes"),
    "step, many rows, pages of 128": dict(lengths=(2200, 70) * 70, page_size=128, k=100),
    "drafts, 8-bit, pages of 48, left padding": EIGHT_BIT | dict(queries=3, page_size=48, left_pad=333),
    "drafts, fp16, ragged": dict(dtype=torch.float16, queries=[1, 9, 0, 2]),
    "drafts, 32 heads": dict(heads=32, queries=7),
    "prefill, pages of 16, left padding": dict(queries=9, page_size=16, left_pad=333),
    "prefill, contiguous, additive mask": dict(queries=40, page_size=None, mask="additive"),
    "prefill, 8-bit, contiguous, 20 heads": EIGHT_BIT | dict(queries=70, page_size=None, heads=20, lengths=(1301, 80)),
    "prefill, 8-bit, pages of 32, ragged": EIGHT_BIT | dict(queries=[800, 1], page_size=32),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_oracle(on_hopper, case):  # noqa: F811
    op, scores = indexer_case(**V32 | case)
    first = on_hopper(op)
    # Hopper's FP8 products accumulate in about 13 bits.
    assert_selection(first, scores, op.k, 1e-3 if case.get("fp8") else 1e-5)
    # A missing barrier would show as a result that varies.
    assert all(all(map(torch.equal, Runner("triton")(op), first)) for _ in range(3))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 8])
def test_one_program_takes_a_long_row_with_wide_offsets(on_hopper, queries, monkeypatch):  # noqa: F811
    for name in ("_step_splits", "_prefill_splits"):
        monkeypatch.setattr(indexer_hopper, name, lambda *_: 1)
    for module in (indexer, indexer_hopper):
        monkeypatch.setattr(module, "needs_wide_offsets", lambda _: True)
    op, scores = indexer_case(**V32, queries=queries)
    assert_selection(on_hopper(op), scores, op.k)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 8])
@pytest.mark.parametrize("page", [-1, 1 << 30])
def test_a_page_that_does_not_exist_scores_zero(page, queries):
    op, scores = indexer_case(**V32 | EIGHT_BIT, queries=queries)
    op.block_table[0, 2], scores[0, :, 128:192] = page, 0
    assert_selection(Runner("triton")(op, checks=False), scores, op.k, 1e-3)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.quick("[step, 8-bit]")
def test_builds_for_sm_90_alone(case):
    op, compiler = indexer_case(**V32 | case)[0], CrossCompiler(TARGETS[90])
    run_with(op, compiler)
    assert [launch.kernel.spec.gluon for launch in compiler.launches] == [True, True]
    assert not is_special(kernels_for(op, 80))
    (scoring, selection), (scorer, selector) = (launch.kernel.spec for launch in compiler.launches), compiler.binaries
    # These address their one allocation from the start of shared memory.
    assert selector.metadata.shared == LIST_AT.value + selection.list_and_ring_bytes
    if isinstance(scoring, HopperStepScoresSpec):
        assert scorer.metadata.shared == scoring.tiles * 64 * 128 * op.q.itemsize
    code = disassemble(scorer)
    # A copy that names an odd pair of registers is an illegal instruction.
    assert not re.search(r"desc\[UR\d*[13579]\]", code)
    # Each warpgroup has one product in its loop, which is not serialised and spills nothing.
    products = re.findall(r"WARPGROUP.ARRIVE.*?WARPGROUP.DEPBAR.*?FMNMX.*?BRA", code, re.DOTALL)
    assert len(products) == scoring.rows // scoring.queries and not re.search("STL|LDL", "".join(products))


def drawn_from(*values):
    return lambda shape: torch.tensor(values)[torch.randint(len(values), shape)]


def misleading(raised):
    """Raises the keys that a whole row's sample holds, so that the list falls short or overflows."""
    return lambda shape: torch.randn(shape) + raised * (torch.arange(shape[1]) % 128 >= 120)


ROWS = {
    "normal": torch.randn,
    "far from zero": lambda shape: torch.randn(shape) + 1000,
    "some ties": lambda shape: torch.randn(shape).round(decimals=1),
    "zeros": drawn_from(0.0, -0.0),
    "extremes": drawn_from(0.0, -0.0, 1e-42, -1e-42, 1.0, -1.0, math.inf, math.nan, -math.nan),
    "a few NaN": lambda shape: torch.randn(shape).where(torch.rand(shape) > 0.02, math.nan),
    "mostly hidden": lambda shape: torch.randn(shape).where(torch.rand(shape) < 0.06, -math.inf),
    "rising": lambda shape: torch.arange(float(shape[1])).expand(shape),
    "sampled keys high": misleading(100),
    "sampled keys low": misleading(-100),
}


@pytest.mark.gpu
@pytest.mark.parametrize("as_mask", [False, True], ids=["from keys", "from a mask"])
@pytest.mark.parametrize(("queries", "k"), [(24, 2048), (140, 2048), (24, 77)])
@pytest.mark.parametrize("draw", ROWS.values(), ids=ROWS)
def test_selection_equals_a_stable_sort(on_hopper, draw, queries, k, as_mask):  # noqa: F811
    keys, rooms = 32768, [indexer_hopper.TOPK.keys, indexer_hopper.STEP_TOPK.keys]
    edges = torch.tensor([keys, 0, 1, 2047, 2048, 2049, *rooms, *(room + 1 for room in rooms)])
    end = torch.cat([edges, torch.randint(keys, (queries - len(edges),))])
    start = torch.randint(4000, (queries,)) * (torch.arange(queries) >= len(edges))
    start[-2:], end[-2:] = torch.tensor([4003, 9001]), torch.tensor([4003 + k, 9000])
    visible = (torch.arange(keys) >= start[:, None]) & (torch.arange(keys) < end[:, None])
    # Every product is 1, and its factor or bias makes it any score.
    ones = torch.eye(1, 16)
    op = IndexerTopk(
        q=ones.repeat(1, queries, 1, 1), weights=torch.ones(1, queries, 1), key_cache=ones.repeat(1, keys, 1), k=k,
        key_start=start[None], key_end=end[None],
    )  # fmt: skip
    if as_mask:
        scores = draw((queries, keys))
        op, visible = dataclasses.replace(op, q=0 * op.q, mask=scores[None, :, None]), visible & (scores != -math.inf)
    else:
        op = dataclasses.replace(op, scale_cache=draw((1, keys)))
        scores = op.scale_cache.expand(queries, -1)
    (picked, indices), (right_scores, right_indices) = on_hopper(op), select_best(scores, visible, op.k)
    assert torch.equal(indices[0].long(), right_indices)
    torch.testing.assert_close(picked[0], right_scores, atol=0, rtol=0, equal_nan=True)

"""Generated attention programs give eager's outputs and caches, and every equivalent spelling is lowered.

For a long run: `LATENTC_PROGRAMS=2000 LATENTC_SEED=1 pytest -s tests/generated`, which also prints a tally.
"""

import dataclasses
import os
from collections import Counter

import hypothesis
import pytest
import torch
from hypothesis import strategies

import latentc
from latentc.ir.reader import Reader
from latentc.testing import Rewritten
from tests.generated.program import IN_PLACE, Layer, Program, inputs

COUNT, SEED = int(os.environ.get("LATENTC_PROGRAMS", 30)), int(os.environ.get("LATENTC_SEED", 0))
CHOICES = {field.name: field.metadata["choices"] for field in dataclasses.fields(Program)}
PROGRAMS = strategies.builds(Program, **{name: strategies.sampled_from(choices) for name, choices in CHOICES.items()})


def check(program):
    """Returns what became of the program's attention."""
    torch.compiler.reset()

    def layer(tensors):
        return Layer(program, tensors)()

    rewritten = Rewritten(layer, dynamic=program.dynamic)
    # The second call has other values, so nothing of the first may be baked in.
    for seed in range(2):
        ours, eagers = inputs(program, seed), inputs(program, seed)
        torch.testing.assert_close(rewritten(ours), layer(eagers), atol=2e-4, rtol=2e-4, equal_nan=True)
        torch.testing.assert_close(ours, eagers, atol=0, rtol=0)
    assert len(rewritten.reports) == 1
    assert all(declined.what != "graph" for declined in rewritten.declined), rewritten.declined

    ops = rewritten.ops
    if program.must_lower:
        assert ops["mla_attention" if program.selection == "none" else "sparse_attention"] == 1
        assert ops["indexer_topk"] == program.has_indexer
        assert all(call.get("value_cache") is None for call in rewritten.calls(Reader))
        if not program.changes_gathered_rows:
            assert not rewritten.declined
            assert bool(ops["kv_update"]) == (program.write in IN_PLACE)
    lowered = ops["mla_attention"] + ops["sparse_attention"]
    return "lowered" if lowered else "declined with a reason" if rewritten.declined else "left alone"


def test_generated_programs():
    tally = Counter()

    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=COUNT, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(PROGRAMS)
    def run(program):
        tally["near miss" if program.miss else "spelling", check(program)] += 1

    run()
    print(*(f"{kind}, {outcome}: {count}" for (kind, outcome), count in sorted(tally.items())), sep="\n")
    assert tally["spelling", "lowered"] >= COUNT // 4


@pytest.mark.parametrize(
    "program",
    [Program(heads=1, core="matmul"), Program(form="keys absorbed"), Program(sharing="repeat", scale="keys")],
    ids=repr,
)
def test_widths_that_are_plain_integers_become_symbols_and_still_lower(program):
    assert check(dataclasses.replace(program, dynamic=True, write="no cache", queries=3)) == "lowered"


def test_a_scale_for_each_head_on_a_single_score():
    assert check(Program(batch=1, write="no cache", core="matmul", scale="per head")) == "lowered"


def test_absorbed_heads_may_be_symbolic():
    assert check(Program(rope=0, form="absorbed", dynamic=True)) == "lowered"


def test_a_program_under_inductor():
    program = Program(queries=2, write="pages", projection="dora", core="matmul", softmax="exp", selection="argsort")
    ours, eagers = inputs(program), inputs(program)
    with latentc.record() as reports:
        got = torch.compile(lambda tensors: Layer(program, tensors)(), backend="latentc")(ours)
    torch.testing.assert_close((got, ours), (Layer(program, eagers)(), eagers), atol=2e-4, rtol=2e-4)
    assert [(report.ops["sparse_attention"], report.ops["indexer_topk"]) for report in reports] == [(1, 1)]

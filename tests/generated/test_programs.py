"""Generated programs do as eager does, and every plain spelling is lowered. `search.py` makes longer runs."""

import dataclasses

import pytest
import torch

import latentc
from tests.generated.checking import check
from tests.generated.inputs import arguments, values
from tests.generated.layer import layer
from tests.generated.program import IN_PLACE, Program
from tests.generated.search import run, summary


@pytest.mark.parametrize("step", [60, pytest.param(7, marks=pytest.mark.slow)])
def test_generated_programs(step):
    trials = [run(seed) for seed in range(0, 1200, step)]
    assert not [str(trial) for trial in trials if trial.failure], summary(trials)
    assert sum(trial.lowered for trial in trials) > len(trials) / 2, summary(trials)


def test_a_constant_cast_through_float64_has_a_float64_reference():
    trial = run(20110)
    assert trial.lowered and not trial.failure


def lowers_with_symbolic_sizes(program):
    return check(dataclasses.replace(program, dynamo=True, dynamic=True)).lowered


@pytest.mark.parametrize(
    "program",
    [Program(heads=1, core="matmul"), Program(form="keys absorbed"), Program(sharing="repeat", scale="keys")],
    ids=repr,
)
@pytest.mark.slow
def test_widths_that_are_plain_integers_become_symbols_and_still_lower(program):
    assert lowers_with_symbolic_sizes(dataclasses.replace(program, write="no cache", queries=3))


@pytest.mark.slow
def test_a_symbolic_length_that_a_guard_holds_at_1():
    assert lowers_with_symbolic_sizes(Program(past=0, read="live", core="matmul", selection="topk"))


def test_a_sink_among_the_logits_and_a_floor_under_their_maximum():
    assert check(Program(form="absorbed", sink=True, softmax="floored")).lowered


def test_a_sink_behind_a_symbolic_number_of_keys():
    assert lowers_with_symbolic_sizes(Program(write="cat", core="matmul", form="absorbed", sink=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        Program(subject="experts", routing="topk", expert_core="sorted", combination="scatter_add"),
        Program(subject="experts", batch=1, queries=2, top_k=2),
        Program(batch=4, queries=4, form="one einsum", core="baddbmm"),
        Program(past=1, rope=2, read="live", core="baddbmm", selection="given", scattering="counted"),
        Program(scale="query", core="padded sdpa"),
    ],
    ids=repr,
)
def test_sizes_that_share_a_symbol_or_are_derived_from_others(program):
    assert lowers_with_symbolic_sizes(program)


def test_keys_from_one_page_are_not_reported_as_experts():
    assert check(
        Program(batch=1, past=1, write="pages", read="live", form="split", projection="matmul", core="baddbmm")
    ).lowered


@pytest.mark.parametrize("write", IN_PLACE)
def test_a_cached_latent_need_not_be_narrower_than_its_heads(write):
    assert check(Program(heads=2, rope=0, write=write)).lowered


def test_doras_scales_on_a_single_key_are_no_bias():
    assert check(Program(batch=1, past=0, read="live", projection="dora", core="matmul", sink=True)).lowered


def test_a_scale_for_each_head_on_a_single_score():
    assert check(Program(batch=1, write="no cache", core="matmul", scale="per head")).lowered


@pytest.mark.slow
def test_absorbed_heads_may_be_symbolic():
    assert lowers_with_symbolic_sizes(Program(rope=0, form="absorbed"))


@pytest.mark.slow
def test_a_program_under_inductor():
    program = Program(queries=2, write="pages", projection="dora", core="matmul", softmax="exp", selection="argsort")
    ours, eagers = (arguments(program, values(program, 0)) for _ in range(2))
    with latentc.record() as reports:
        got = torch.compile(lambda given: layer(program, given), backend="latentc")(ours)
    torch.testing.assert_close((got, ours), (layer(program, eagers), eagers), atol=2e-4, rtol=2e-4)
    assert [(report.ops["sparse_attention"], report.ops["indexer_topk"]) for report in reports] == [(1, 1)]

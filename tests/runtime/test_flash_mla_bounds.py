"""A seeded sample of FlashMLA's own cases, made small and held to its bounds against float64.

A card draws more of them, and larger ones. `python -m benchmarks.flash_mla_suite` runs them all.
"""

import functools
import random
from dataclasses import replace

import pytest
import torch

from benchmarks.flash_mla_suite import builds, errors, workers
from benchmarks.flash_mla_suite.__main__ import main
from benchmarks.flash_mla_suite.cases import V4, V32, V41, V41_FP4, Dense, Prefill, Selection, Sparse, all_cases
from latentc.compat import flash_mla
from latentc.kernels.launchers import RecordingLauncher
from latentc.kernels.targets import TARGETS
from tests.runtime.test_flash_mla import attend

SEEDS = range(24 if torch.cuda.is_available() else 6)
CPU = torch.device("cpu")
SMALL = {
    "dense": Dense(3, 2, 70, 4, 2, varying=False, causal=True),
    "sparse": Sparse(3, 1, 8, (Selection(V4, 40, 16, 5), Selection(V4, 40, 16, 2, cut=True))),
    "prefill": Prefill(3, 20, 32, 8, 576, sinks=True),
}
suite = functools.cache(all_cases)


@pytest.fixture
def draw(seed):
    """The suite makes bf16 the default type, which nothing of ours may pick up."""
    torch.set_default_dtype(torch.bfloat16)
    yield random.Random(seed).choice
    torch.set_default_dtype(torch.float32)


def small_case(runner, draw, cases):
    return draw(cases).shrunk(draw([1, 6, 37]) if runner.kernels == "triton" else 2)


def assert_within_bounds(runner, case):
    measured = errors.measure(case, runner.device, runner.kernels).tolist()
    assert not errors.complaints(case, measured), case
    return dict(zip(case.bounds, measured, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.quick("reference-0", "interpret-0")
def test_dense_decoding(runner, draw):
    case = small_case(runner, draw, suite()["dense decoding"] + suite()["dense decoding, several key heads"])
    # The suite has no sequence that is shorter than its queries, and no empty one among short ones.
    assert_within_bounds(runner, replace(case, keys=draw([3, 20, 140]), some_empty=draw([False, True])))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("layout", "caches"), [(V32, 1), (V4, 1), (V4, 2), (V41, 2), (V41_FP4, 2)])
@pytest.mark.quick("V4-2-2")
def test_sparse_decoding(runner, layout, caches, draw):
    cases = [case for case in suite()[f"sparse decoding, {layout}"] if len(case.selections) == caches]
    # The suite's -1 come only after a query's last index.
    case = replace(small_case(runner, draw, cases), invalid=draw([0, 0, 0.3, 1]))
    # The suite allows 5e-6. Rounding the two caches' parts before they are merged would come close to that.
    assert assert_within_bounds(runner, case)["out"][1] <= 3.5e-6


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("keys", ["plain", "amplified"])
@pytest.mark.quick("reference-plain-0", "interpret-plain-0")
def test_sparse_prefill(runner, keys, draw):
    cases = [case for case in suite()["sparse prefill"] if case.amplified == (keys == "amplified")]
    case = small_case(runner, draw, cases)
    assert_within_bounds(runner, case if case.amplified else replace(case, cosine=7e-6))


def test_the_suite_has_as_many_cases_as_flash_mlas():
    assert [len(cases) for cases in suite().values()] == [1022, 1314, 240, 4476, 841, 673, 914, 87]


def test_the_suites_reference_agrees_with_the_tests_own():
    problem = errors.draw(SMALL["sparse"], CPU, torch.float64)
    keys, got = problem.keys(slice(None)), errors._attend(problem, slice(None))
    want = attend(problem.q, keys, ~problem.hidden, problem.scale, problem.sinks)
    torch.testing.assert_close((got["out"], got["largest"], got["lse"]), want)


def test_the_kernels_of_a_huge_case_are_found_without_its_memory():
    case, recorder = max(suite()["sparse prefill"], key=workers.bytes_needed), RecordingLauncher(TARGETS[90])
    builds.build_kernels(case, recorder)
    assert [launch.kernel.spec.wide for launch in recorder.launches] == [True]


def one_value(number):
    def plant(result):
        result[(-1,) * result.ndim] += number

    return plant


@pytest.mark.parametrize("kind", SMALL)
@pytest.mark.parametrize(
    ("place", "name", "plant"),
    [
        (0, "out", one_value(0.01)),
        (0, "out", one_value(torch.nan)),
        (0, "out", lambda out: out.mul_(1.008)),  # which only the cosine shows
        (-1, "lse", one_value(0.002)),
        (-1, "lse", one_value(torch.inf)),
    ],
)
def test_a_wrong_result_fails_its_case(monkeypatch, kind, place, name, plant):
    def faults():
        return errors.complaints(SMALL[kind], errors.measure(SMALL[kind], CPU, "reference", room=1).tolist())

    def spoilt(*args, **kwargs):
        results = function(*args, **kwargs)
        plant(results[place])
        return results

    function = flash_mla.flash_mla_sparse_fwd if kind == "prefill" else flash_mla.flash_mla_with_kvcache
    assert not faults()
    monkeypatch.setattr(flash_mla, function.__name__, spoilt)
    assert [fault.split()[0] for fault in faults()] == [name]


@pytest.mark.slow
def test_the_command_resumes_from_its_log_and_fails_unless_all_cases_pass(tmp_path, capsys, monkeypatch):
    def run(*more):
        status = main(["--device=cpu", "--sample=2", "--only=prefill", f"--log={tmp_path / 'log'}", *more])
        return status, capsys.readouterr().out.splitlines()[-2].split()[1:]

    assert run("--seconds=0") == (1, ["0", "0", "2"])
    with monkeypatch.context() as patch:
        right = flash_mla.flash_mla_sparse_fwd
        patch.setattr(flash_mla, right.__name__, lambda q, *rest, **named: right(-q, *rest, **named))
        # The plant would not reach another process.
        patch.setattr(f"{main.__module__}.run_all", lambda run: workers._work(run, *run.cases().values(), 1e9, True))
        patch.setattr(torch, "set_default_dtype", lambda dtype: None)
        assert run() == (1, ["0", "2", "0"])
    assert run("--jobs=2") == (0, ["2", "0", "0"])
    assert run("--seconds=0") == (0, ["2", "0", "0"])
    assert run("--seconds=0", "--kernels=interpret") == (1, ["0", "0", "2"])

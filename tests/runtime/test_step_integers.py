"""A step that takes Python integers, as one on a sliding-window cache does, is captured once for all their values."""

import pytest
import torch
import transformers

from latentc.driver.host_integers import move_integers
from latentc.driver.inductor import compile_graph
from latentc.driver.options import Options
from latentc.driver.plain_steps import plain_step
from latentc.driver.rewrite import rewrite
from latentc.ir.project import Project
from latentc.runtime import capture
from latentc.testing import Rewritten
from tests import families
from tests.models.stepping import compare_steps
from tests.passes import programs
from tests.runtime.helpers import quiet


def capturing(inductor=False):
    def backend(module, inputs):
        rewrite(module, Options.parse())
        if (step := plain_step(module.graph)) is None:
            return module.forward
        arithmetic = move_integers(module, step.device)
        return capture.CapturedStep(compile_graph(module, inputs, {}) if inductor else module.forward, step, arithmetic)

    return backend


def assert_follows_its_integer(after, inductor=False):
    def step(length, *operands):
        return programs.sdpa(*operands).contiguous(), after(torch.arange(6), length), length + 1

    compiled, operands = torch.compile(step, backend=capturing(inductor), fullgraph=True), programs.operands()
    for length in (9, 2, 3, 7, 4, 1 << 40, 5):
        got, want = compiled(length, *operands), step(length, *operands)
        torch.testing.assert_close(got[0], want[0])
        torch.testing.assert_close(got[1:], want[1:], atol=0, rtol=0)


@pytest.mark.parametrize(
    "after",
    [
        lambda places, length: places.clone(),
        lambda places, length: places + length,
        lambda places, length: (places - max(length - 3, 0)) * (length % 4),
        lambda places, length: (places < length) & (places != length // 2),
        lambda places, length: places.sum() + length,
    ],
    ids=["only returned", "added", "several", "compared", "no axes"],
)
def test_one_capture_serves_every_value(captures, after):
    assert_follows_its_integer(after)
    assert len(captures) == 1


@pytest.mark.smoke
def test_inductor_bakes_no_value_into_its_kernels(captures):
    assert_follows_its_integer(lambda places, length: (places + length).roll(1) - max(length - 3, 0), inductor=True)
    assert len(captures) == 1


@pytest.mark.parametrize(
    "after",
    [
        lambda places, length: places.sum().int() + length % 9,
        lambda places, length: places.bfloat16() * length,
        lambda places, length: places.add(length, alpha=2),
        lambda places, length: torch.full_like(places, length),
        lambda places, length: places[length % 5 :].sum(),
        lambda places, length: places + length / 2,
    ],
    ids=["narrower", "floats", "scaled", "filled", "a size", "a float"],
)
def test_other_uses_of_an_integer_are_left_to_inductor(captures, after):
    assert_follows_its_integer(after)
    assert not captures


def test_an_integer_is_no_symbolic_size_for_the_projections():
    def step(length, rows, weight, *operands):
        return programs.sdpa(*operands), torch.nn.functional.linear(rows, weight), length + 1

    compiled = Rewritten(step, dynamic=None)
    given = (torch.randn(2, 64).bfloat16(), torch.randn(2048, 64).bfloat16(), *programs.operands())
    for length in (3, 4):
        assert compiled(length, *given)[2] == length + 1
    assert len(compiled.graphs) == 2 and len(compiled.calls(Project)) == 1


@quiet
@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v4", "dots3_note"])
def test_a_window_is_captured_once_while_it_fills_and_once_when_full(captures, family):
    model = families.build(family, sliding_window=8)
    compare_steps(model, torch.compile(model, backend=capturing()), "static", [*range(2, 20)], eager_until=2)
    assert len(captures) == 2


@quiet
@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v4", "dots3_note"])
def test_so_it_is_in_generate_with_padding(captures, family):
    model, (ids, mask) = families.build(family, sliding_window=8), families.prompt(2, 3, 1)
    given = dict(input_ids=ids, attention_mask=mask, max_new_tokens=16, cache_implementation="static")
    steps = transformers.CompileConfig(backend=capturing(), mode=None)
    steps._compile_all_devices = True
    assert torch.equal(model.generate(**given, compile_config=steps), model.generate(**given))
    assert len(captures) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v4", "dots3_note"])
def test_a_window_on_a_card(monkeypatch, family):
    model, captures, record = families.build(family, device="cuda", sliding_window=8), [], capture.record
    monkeypatch.setattr(capture, "record", lambda *given: captures.append(1) or record(*given))
    compiled = torch.compile(model, backend="latentc", mode="reduce-overhead")
    compare_steps(model, compiled, "static", [*range(2, 20)], eager_until=2)
    assert len(captures) == 2

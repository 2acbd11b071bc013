import gc

import pytest
import torch

from latentc.ir import torch_internals
from latentc.ir.op import EXECUTORS
from latentc.lowering.dispatch import LOWERINGS

pytest.register_assert_rewrite("tests.cases", "tests.passes.programs", "tests.models.stepping")
# Tracing makes many objects, and each full collection walks all of torch and transformers.
gc.set_threshold(100_000, 20, 100)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))
        elif (quick := item.get_closest_marker("quick")) and not any(part in item.name for part in quick.args):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    for kind in LOWERINGS:
        EXECUTORS[kind].plans.clear()
    with torch.no_grad():
        yield


@pytest.fixture(params=["reference", "interpret", pytest.param("triton", marks=pytest.mark.gpu)])
def runner(request):
    from tests.cases import Runner

    return Runner(request.param)


@pytest.fixture
def inductor_settings(monkeypatch):
    """Stands in for Inductor, and notes the settings that it is given."""
    given = []

    def compile_with_inductor(module, inputs, settings):
        given.append(settings)
        return module.forward

    monkeypatch.setattr(torch_internals, "compile_with_inductor", compile_with_inductor)
    return given

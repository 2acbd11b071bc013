import pytest
import torch

pytest.register_assert_rewrite("tests.cases", "tests.passes.programs", "tests.models.stepping")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture(params=["reference", "interpret", pytest.param("triton", marks=pytest.mark.gpu)])
def runner(request):
    from tests.cases import Runner

    return Runner(request.param)

"""What else a graph may hold beside an attention, and still come through the second trace."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import latentc
from latentc.testing import check_rewrite
from tests.passes.programs import assert_matches, operands, sdpa

NEIGHBOURS = {
    "flex attention": lambda x: flex_attention(x, x, x, lambda score, b, h, q, key: score + x[0, 0, key, 0]),
    "vmap": lambda x: torch.vmap(lambda row: row * row.sum())(x + 1),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)),
    "a constant": lambda x: x[..., :2] + torch.tensor([1.0, 2.0]),
}
TRANSFORMS = {
    "grad": lambda x: torch.func.grad(lambda y: y.sin().sum())(x),
    "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1],
}


@pytest.mark.parametrize("neighbour", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_the_attention_is_lowered(neighbour):
    assert_matches(lambda x, *rest: (neighbour(x), sdpa(*rest)), torch.randn(2, 4, 9, 16), *operands())


def test_a_checkpoint_is_looked_into():
    assert_matches(lambda *args: checkpoint(sdpa, *args, use_reentrant=False), *operands())


def test_autocast_inside_the_function():
    assert_matches(torch.autocast("cpu", torch.bfloat16)(sdpa), *operands(), tolerance=5e-2)


def test_a_region_that_turns_autocast_off_stays_in_fp32():
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(torch.autocast("cpu", enabled=False)(sdpa), *operands())
        assert torch.is_autocast_enabled("cpu")


def test_autocast_switched_by_hand_is_never_wrong():
    def switched(*args):
        torch.set_autocast_enabled("cpu", True)
        out = sdpa(*args), args[1] @ args[1].mT
        torch.set_autocast_enabled("cpu", False)
        return out

    check_rewrite(switched, *operands(), tolerance=5e-2)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_derivative_leaves_the_graph_to_inductor(transform):
    rewritten = check_rewrite(lambda x, *rest: (transform(x), sdpa(*rest)), torch.randn(3), *operands())
    assert not rewritten.ops and [declined.what for declined in rewritten.declined] == ["graph"]


def test_training_is_not_warned_of_a_trace_that_fails(inductor_settings):
    compiled = torch.compile(lambda x: TRANSFORMS["grad"](x).softmax(-1), backend="latentc")
    with torch.enable_grad(), latentc.record() as reports:
        assert compiled(torch.randn(3, requires_grad=True)).requires_grad
    assert reports[0].failure and not reports[0].declined

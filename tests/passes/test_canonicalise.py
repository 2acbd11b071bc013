import functools

import pytest
import torch

from latentc.passes import assemble_cat, functionalise_locals, match_attention, real_rotation, share_metadata
from latentc.passes.fusion import straighten_scans
from latentc.testing import check_rewrite
from tests.passes.programs import assert_matches, operands, sdpa, targets


def ops_after(function, rewrite, *args):
    """`function` runs beside an attention, without which the graph would be left as it is."""

    def both(*given):
        return function(*given[: len(args)]), sdpa(*given[len(args) :])

    return targets(assert_matches(both, *args, *operands(), passes=[rewrite, match_attention]))


def filled(first=slice(0, 3), second=slice(3, 5), between=lambda out, a: 0):
    def fill(a, b):
        out = a.new_zeros(4, 5)
        out[:, first] = a
        extra = between(out, a)
        out[:, second].copy_(b)
        return out.sin(), extra

    return fill


@pytest.mark.parametrize("function", [filled(), filled(slice(2, 5), slice(0, 2))])
def test_a_tensor_filled_by_slices_becomes_a_cat(function):
    assert "copy_" not in ops_after(function, assemble_cat, torch.randn(4, 3), torch.randn(2))


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(filled(second=slice(2, 4)), id="overlap and gap"),
        pytest.param(filled(between=lambda out, a: out.sum()), id="read while half full"),
        pytest.param(filled(between=lambda out, a: a.mul_(2)), id="source changes"),
        pytest.param(filled(between=lambda out, a: out[:, 3:]), id="slice kept"),
    ],
)
def test_other_fills_stay(function):
    assert ops_after(function, assemble_cat, torch.randn(4, 3), torch.randn(2)).count("copy_") == 2


def test_an_in_place_op_on_a_temporary_becomes_pure():
    ops = ops_after(lambda x: x.sin().mul_(2).add_(x).view(-1), functionalise_locals, torch.randn(4, 3))
    assert not {"mul_", "add_"} & set(ops)


def seen_through_a_view(x):
    y = x.sin()
    row = y[0]
    y.mul_(2)
    return row + 1


@pytest.mark.parametrize("function", [lambda x: x.mul_(2), lambda x: x[0].mul_(2), seen_through_a_view])
def test_a_write_that_others_see_stays(function):
    assert "mul_" in ops_after(function, functionalise_locals, torch.randn(4, 3))


def test_identical_computations_are_shared():
    ops = ops_after(lambda x: (x.cumsum(0) + 1) * (x.cumsum(0) + 1.0), share_metadata, torch.arange(5))
    assert (ops.count("cumsum"), ops.count("add")) == (1, 2)


def across_a_write(x):
    before = x.cumsum(0)
    x.add_(1)
    return before * x.cumsum(0)


@pytest.mark.parametrize(
    "function",
    [across_a_write, lambda x: x.cumsum(0).add_(1) * x.cumsum(0), lambda x: (x.cumsum(0), x.cumsum(0)[1:])],
)
def test_sharing_respects_writes_and_results(function):
    assert ops_after(function, share_metadata, torch.arange(5)).count("cumsum") == 2


def test_random_numbers_are_not_shared():
    ops = ops_after(lambda x: (torch.rand_like(x) - torch.rand_like(x)).abs().sum() > 0, share_metadata, torch.ones(9))
    assert ops.count("rand_like") == 2


def test_a_disabled_pass_does_not_run():
    assert not check_rewrite(sdpa, *operands(), options={"disable": ["match_attention"]}).ops


def rotated(rotation):
    def rotate(x, angles):
        return torch.view_as_real(torch.view_as_complex(x.view(2, 5, 3, 2)) * rotation(angles)).flatten(2)

    return rotate


@pytest.mark.parametrize(
    ("rotation", "left"),
    [
        (lambda angles: (torch.polar(torch.ones_like(angles), angles) * 1.5).unsqueeze(0), set()),
        (lambda angles: functools.reduce(torch.Tensor.to, ["cpu"] * 61, torch.polar(angles.abs(), angles)), set()),
        (lambda angles: torch.complex(angles, angles + 1).sqrt(), {"complex"}),
        (lambda angles: torch.complex(angles, angles + 1).conj(), {"complex", "view_as_complex"}),
    ],
)
def test_a_complex_rotation_becomes_real_arithmetic(rotation, left):
    ops = ops_after(rotated(rotation), real_rotation, torch.randn(2, 5, 6), torch.randn(5, 3))
    assert {"view_as_complex", "polar", "complex"} & set(ops) == left


@pytest.mark.parametrize(
    ("scan", "sizes", "axis", "reshaped"),
    [
        (torch.cummax, (2, 9, 1), 1, True),
        (torch.cummin, (9, 1, 1), -3, True),
        (torch.cummax, (2, 9, 2), 1, False),
        (torch.cummax, (2, 9), 1, False),
        (torch.cummin, (), 0, False),
    ],
)
def test_a_running_extreme_moves_to_the_last_axis_where_that_needs_no_copy(scan, sizes, axis, reshaped):
    def extremes(x):
        values, places = scan(x, axis)
        return values + places

    before, after = (ops_after(extremes, each, torch.randn(sizes)) for each in (assemble_cat, straighten_scans))
    assert after.count("reshape") - before.count("reshape") == 3 * reshaped and after.count(scan.__name__) == 1

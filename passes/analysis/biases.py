"""What is added to the scores, as an expression that keeps eager's grouping and dtypes. None stands for 0."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx

from ..graph import value
from .access import Access, Axis
from .conditions import Condition, emit_conditions, emit_exactly
from .materialise import Group, Materialiser


@dataclass(frozen=True)
class Sum:
    """Of each term times its factor, from the left, and no wider than `dtype`."""

    terms: tuple[tuple[float, "Bias"], ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Fill:
    """`kept` where `condition` holds, and `fill` elsewhere."""

    condition: Condition
    kept: "Bias | None"
    fill: float
    dtype: torch.dtype


Bias = Access | Sum | Fill


def sum_of(terms: Iterable[tuple[float, Bias | None]], dtype: torch.dtype) -> Bias | None:
    present = tuple((factor, term) for factor, term in terms if term is not None)
    return Sum(present, dtype) if present else None


def in_float32(bias: Bias) -> Bias:
    if not isinstance(bias, Sum):
        return bias
    return Sum(tuple((factor, in_float32(term)) for factor, term in bias.terms), torch.float32)


def terms_of(bias: Bias | None) -> list[Access]:
    """Every tensor that it reads."""
    if isinstance(bias, Sum):
        return [part for _, term in bias.terms for part in terms_of(term)]
    if isinstance(bias, Fill):
        return [bias.condition.access, *terms_of(bias.kept)]
    return [] if bias is None else [bias]


def axes_of(bias: Bias | None) -> set[Axis]:
    return {axis for term in terms_of(bias) for axis in term.axes}


def emit_expression(build: Materialiser, bias: Bias, *groups: Group) -> fx.Node:
    """With a dimension for each group, of size 1 where nothing varies along it."""
    if isinstance(bias, Access):
        return emit_exactly(build, bias, *groups)

    def widened(node: fx.Node) -> fx.Node:
        return build.cast(node, torch.promote_types(value(node).dtype, bias.dtype))

    if isinstance(bias, Fill):
        holds = emit_conditions(build, [bias.condition], *groups)
        kept = build.zeros_like(holds) if bias.kept is None else emit_expression(build, bias.kept, *groups)
        return build.where(holds, widened(kept), bias.fill)
    total = None
    for factor, term in bias.terms:
        node = emit_expression(build, term, *groups)
        # A mask that is added as it is keeps its dtype, whose minimum hides a key.
        if factor != 1 or len(bias.terms) > 1 or not value(node).is_floating_point():
            node = widened(node) if factor == 1 else build.mul(widened(node), factor)
        total = node if total is None else build.add(total, node)
    assert total is not None
    fits = torch.promote_types(value(total).dtype, bias.dtype) == bias.dtype
    return total if fits else build.cast(total, bias.dtype)

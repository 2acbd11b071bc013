"""Reads a tensor as an affine map of one input: a matrix product, with any bias, scales and low-rank adapters."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from ..graph import value
from .access import ONE, Access, Axis, Index, ScaleFactor
from .arithmetic import as_scaled_by_tensor, as_sum, scaled
from .contraction import Contraction, as_contraction
from .materialise import Group, Materialiser
from .tracer import Tracer

# How many sums and scales deep a projection is sought. DoRA needs four.
_MOST_DEPTH = 6
_RANK_ONE = Axis("rank", ONE)


class Monomial(NamedTuple):
    """`factor * product(scale_factors) * product(matrices)`, summed over `inner`."""

    factor: float
    scale_factors: tuple[ScaleFactor, ...] = ()
    matrices: tuple[Access, ...] = ()
    inner: tuple[Axis, ...] = ()
    exceeds_fp16: bool = False

    @property
    def axes(self) -> set[Axis]:
        parts = (*self.matrices, *(scale_factor.access for scale_factor in self.scale_factors))
        return {axis for part in parts for axis in part.axes} - set(self.inner)

    def times(self, factor: float, *scale_factors: ScaleFactor) -> "Monomial":
        return self._replace(factor=self.factor * factor, scale_factors=(*self.scale_factors, *scale_factors))

    def renamed(self, old: Axis, new: Axis) -> "Monomial":
        renaming = {old: Index.over([new])}
        return self._replace(matrices=tuple(matrix.substitute(renaming) for matrix in self.matrices))


class _Term(NamedTuple):
    """`sum over width of weight * source`, or the weight alone."""

    weight: Monomial
    source: Access | None = None
    width: Axis | None = None


@dataclass
class Projection:
    """`(sum over width of sum(weight) * rows) + sum(bias)`, whose features lie along `outputs`."""

    rows: Access
    width: Axis
    outputs: Sequence[Axis]
    weight: list[Monomial]
    bias: list[Monomial]

    @property
    def is_one_matrix(self) -> bool:
        return len(self.weight) == len(self.weight[0].matrices) == 1

    @property
    def weight_axes(self) -> set[Axis]:
        return {axis for monomial in self.weight for axis in monomial.axes}


def same_rows(tracer: Tracer, access: Access, axis: Axis, rows: Access, width: Axis) -> bool:
    return tracer.prover.equal(axis.size, width.size) and access.substitute({axis: Index.over([width])}) == rows


def as_projection(
    tracer: Tracer,
    access: Access,
    outputs: Sequence[Axis],
    key: Sequence[Axis],
    of: tuple[Access, Axis] | None = None,
) -> Projection | None:
    """`access`, whose features lie along `outputs`, as a map that is the same for every key. `of` names its input."""
    terms = _terms(tracer, access, set(outputs), key, _MOST_DEPTH)
    bias = [term.weight for term in terms if term.source is None]
    linear = [(term.weight, term.source, term.width) for term in terms if term.source and term.width]
    if any(not term.weight.axes.isdisjoint(key) for term in terms):
        return None
    for rows, width in [of] if of else dict.fromkeys((source, width) for _, source, width in linear):
        weight = [found for term in linear if (found := _weight_on(tracer, *term, rows, width, key))]
        if linear and len(weight) == len(linear):
            return Projection(rows, width, outputs, weight, bias)
    return None


def _terms(tracer: Tracer, access: Access, outputs: set[Axis], key: Sequence[Axis], depth: int) -> list[_Term]:
    factor, access = scaled(tracer, access)
    as_it_is = [_Term(Monomial(factor, (ScaleFactor(access),)))]
    if not depth or (key and not access.varies_along(key)):
        return as_it_is

    def of(part: Access | Contraction, multiplier: float, *scale_factors: ScaleFactor) -> list[_Term]:
        found = (
            _product(tracer, part, part.ordered_by(outputs))
            if isinstance(part, Contraction)
            else _terms(tracer, part, outputs, key, depth - 1)
        )
        if _is_difference(found) and (scale_factors or abs(factor * multiplier) > 1):
            return []
        return [term._replace(weight=term.weight.times(factor * multiplier, *scale_factors)) for term in found]

    if (product := as_contraction(tracer, access)) is not None:
        parts = [of(product, 1.0)]
    elif (scaled_by := as_scaled_by_tensor(tracer, access, key)) is not None:
        parts = [of(scaled_by[0], 1.0, scaled_by[1])]
    else:
        parts = [of(part, multiplier) for multiplier, part in as_sum(tracer, access)]
    terms = [term for part in parts for term in part]
    is_linear = all(parts) and any(term.source for term in terms)
    return terms if is_linear and not (_is_difference(terms) and abs(factor) > 1) else as_it_is


def _is_difference(terms: list[_Term]) -> bool:
    """Such terms may cancel exactly in the model. Magnified one by one, they would leave their rounding behind."""
    return len({term.weight.factor > 0 for term in terms if term.source}) > 1


def _product(tracer: Tracer, product: Contraction, sides: tuple[Access, Access] | None) -> list[_Term]:
    """`sides` are the weight and the source."""
    if sides is None or len(product.summed) > 1:
        return []
    factor, source = scaled(tracer, sides[1])
    weight = Monomial(factor, matrices=(sides[0],), exceeds_fp16=product.exceeds_fp16)
    return [_Term(weight, source, next(iter(product.summed), _RANK_ONE))]


def _weight_on(
    tracer: Tracer, weight: Monomial, source: Access, axis: Axis, rows: Access, width: Axis, key: Sequence[Axis]
) -> Monomial | None:
    """The weight that takes `rows` to a term, whose `source` is those rows or, in an adapter, a projection of them."""
    if same_rows(tracer, source, axis, rows, width):
        return weight.renamed(axis, width)
    if (product := as_contraction(tracer, source)) is None:
        return None
    for sides in ((product.left, product.right), (product.right, product.left)):
        for first, inner, inner_axis in _product(tracer, product, sides):
            if (
                inner
                and inner_axis
                and same_rows(tracer, inner, inner_axis, rows, width)
                and first.axes.isdisjoint(key)
            ):
                matrices = (*weight.matrices, *first.renamed(inner_axis, width).matrices)
                exceeds_fp16 = weight.exceeds_fp16 or first.exceeds_fp16
                return weight.times(first.factor)._replace(matrices=matrices, inner=(axis,), exceeds_fp16=exceeds_fp16)
    return None


def emit_bias(build: Materialiser, projection: Projection, dtype: torch.dtype, *groups: Group) -> fx.Node:
    terms = []
    for monomial in projection.bias:
        first, *rest = monomial.scale_factors
        term = build.tensor(first.access, *groups, broadcast=True)
        term = build.cast(term, torch.promote_types(value(term).dtype, dtype))
        terms.append(build.scaled_by(term, monomial.factor, rest, *groups))
    return functools.reduce(build.add, terms)


def emit_applied(
    build: Materialiser, projection: Projection, rows: fx.Node, roles: Sequence[Group], backwards: bool = False
) -> fx.Node:
    """The weight applied to `rows` `[batch, queries, heads, width]` or, `backwards`, its transpose.

    Terms are applied one by one, because adding a small adapter to a 16-bit weight would round much of it away.
    """
    terms = []
    for factor, scale_factors, matrices, inner, _ in projection.weight:
        sides = [projection.outputs, *([inner] if inner else []), [projection.width]]
        chain = [
            build.spanning(build.tensor(m, roles[-1], *sides[i : i + 2], broadcast=True), *sides[i : i + 2])
            for i, m in enumerate(matrices)
        ]
        term = build.scaled_by(rows, factor, scale_factors, *roles, projection.outputs) if backwards else rows
        for matrix in chain if backwards else reversed(chain):
            dtype = torch.promote_types(value(rows).dtype, value(matrix).dtype)
            operands = [build.cast(term, dtype), build.cast(matrix, dtype)]
            term = build.einsum("bqho,hoi->bqhi" if backwards else "bqhi,hoi->bqho", operands)
        terms.append(term if backwards else build.scaled_by(term, factor, scale_factors, *roles, projection.outputs))
    return functools.reduce(build.add, terms)

"""Tensors as functions of labelled axes, so that a pattern is the same in any layout or spelling."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
import torch
from torch import fx

from ..graph import value

ZERO, ONE = sympy.Integer(0), sympy.Integer(1)


@dataclass(frozen=True)
class Axis:
    """A loop variable over `range(size)`. Axes of size 1 do not exist: their index is 0."""

    label: str
    size: sympy.Expr = field(compare=False)


@dataclass(frozen=True)
class Index:
    """`offset + sum(step * axis)`, with positive steps."""

    terms: frozenset[tuple[Axis, sympy.Expr]] = frozenset()
    offset: sympy.Expr = ZERO

    @classmethod
    def over(cls, axes: Sequence[Axis]) -> "Index":
        """The position in a dimension that holds `axes`, outermost first."""
        terms, step = [], ONE
        for axis in reversed(axes):
            terms.append((axis, step))
            step *= axis.size
        return cls(frozenset(terms))

    @property
    def axes(self) -> set[Axis]:
        return {axis for axis, _ in self.terms}

    @property
    def largest(self) -> sympy.Expr:
        return self.offset + sum(step * (axis.size - 1) for axis, step in self.terms)

    def __add__(self, other: "Index") -> "Index":
        steps = dict(self.terms)
        for axis, step in other.terms:
            steps[axis] = steps.get(axis, ZERO) + step
        return Index(frozenset(steps.items()), self.offset + other.offset)

    def times(self, factor: sympy.Expr | int) -> "Index":
        return Index(frozenset((axis, step * factor) for axis, step in self.terms), self.offset * factor)

    def plus(self, offset: sympy.Expr | int) -> "Index":
        return Index(self.terms, self.offset + offset)

    def substitute(self, replacements: Mapping[Axis, "Index"]) -> "Index":
        result = Index(frozenset(term for term in self.terms if term[0] not in replacements), self.offset)
        for axis, step in self.terms:
            if axis in replacements:
                result += replacements[axis].times(step)
        return result


@dataclass(frozen=True)
class Access:
    """The elements `node[index]`."""

    node: fx.Node
    index: tuple[Index, ...]

    @property
    def axes(self) -> set[Axis]:
        return {axis for index in self.index for axis, _ in index.terms}

    @property
    def dtype(self) -> torch.dtype:
        return value(self.node).dtype

    def varies_along(self, axes: Iterable[Axis]) -> bool:
        return not self.axes.isdisjoint(axes)

    def substitute(self, replacements: Mapping[Axis, Index]) -> "Access":
        return Access(self.node, tuple(index.substitute(replacements) for index in self.index))

    def at(self, dim: int, index: Index) -> "Access":
        dim %= len(self.index)
        return Access(self.node, (*self.index[:dim], index, *self.index[dim + 1 :]))


class ScaleFactor(NamedTuple):
    """A tensor that multiplies something, or divides it."""

    access: Access
    divides: bool = False


def size_of(axes: Iterable[Axis]) -> sympy.Expr:
    return sympy.Mul(*(axis.size for axis in axes))

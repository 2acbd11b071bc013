"""`linear`, `matmul`, `bmm`, `einsum` and multiply-and-sum as one thing: a sum of products over labelled axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ..graph import arguments, is_tensor, shape, value
from .access import Access, Axis, Index
from .tracer import Tracer

CONTRACTIONS = frozenset({"linear", "matmul", "mm", "bmm", "einsum", "sum"})


@dataclass(frozen=True)
class Contraction:
    left: Access
    right: Access
    summed: tuple[Axis, ...]

    def ordered_by(self, axes: Sequence[Axis] | set[Axis]) -> tuple[Access, Access] | None:
        """The operand that varies along `axes` and then the other, if exactly one does."""
        if self.left.varies_along(axes) == self.right.varies_along(axes):
            return None
        return (self.left, self.right) if self.left.varies_along(axes) else (self.right, self.left)


def as_contraction(tracer: Tracer, access: Access) -> Contraction | None:
    access = tracer.look(access)
    name = tracer.computed_by(access)
    if name not in CONTRACTIONS:
        return None
    if name == "sum":
        return _sum_of_products(tracer, access)
    given = arguments(access.node)
    if name == "einsum":
        operands, equation = given["tensors"], given["equation"]
    else:
        operands = list(given.values())[:2]
        equation = _equation(name, *(value(operand).ndim for operand in operands))
    if len(operands) != 2 or given.get("bias") is not None:
        return None
    found = _by_equation(tracer, access, equation.replace(" ", ""), operands)
    return found and Contraction(tracer.look(found.left), tracer.look(found.right), found.summed)


def scaled(tracer: Tracer, access: Access) -> tuple[float, Access]:
    """`access` as a number times the earliest tensor that it is a multiple of."""
    access = tracer.look(access)
    name = tracer.computed_by(access)
    if name == "neg":
        factor, inner = scaled(tracer, tracer.argument(access, access.node.args[0]))
        return -factor, inner
    if name in ("mul", "div", "true_divide") and not arguments(access.node).get("rounding_mode"):
        first, second = (tracer.argument(access, argument) for argument in access.node.args[:2])
        for tensor, other in [(first, second), (second, first)][: 2 if name == "mul" else 1]:
            multiplier = tracer.constant(other)
            if multiplier and isinstance(tensor, Access) and tensor.dtype.is_floating_point:
                factor, inner = scaled(tracer, tensor)
                return factor * multiplier if name == "mul" else factor / multiplier, inner
    return 1.0, access


def _equation(name: str, left_rank: int, right_rank: int) -> str:
    row, column = "m" * (left_rank > 1), "n" * (right_rank > 1)
    return f"...k,{column}k->...{column}" if name == "linear" else f"...{row}k,...k{column}->...{row}{column}"


def _labels(subscripts: str, rank: int) -> list[Any]:
    """One label a dimension. Those under an ellipsis are numbered from its right, which is how they broadcast."""
    before, dots, after = subscripts.partition("...")
    return [*before, *reversed(range(rank - len(before) - len(after)) if dots else ()), *after]


def _by_equation(tracer: Tracer, access: Access, equation: str, operands: Sequence[fx.Node]) -> Contraction | None:
    inputs, arrow, output = equation.partition("->")
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    position = dict(zip(_labels(output, len(access.index)), access.index, strict=True))
    summed: list[Axis] = []
    found = []
    for subscripts, operand in zip(inputs.split(","), operands, strict=True):
        labelled = list(zip(_labels(subscripts, value(operand).ndim), shape(operand), strict=True))
        for label, size in labelled:
            if label not in position and size != 1:
                axes = tracer.axes(f"{access.node.name}:{label}", size)
                position[label] = Index.over(axes)
                summed += axes
        found.append(Access(operand, tuple(Index() if size == 1 else position[label] for label, size in labelled)))
    return Contraction(found[0], found[1], tuple(summed))


def summand(tracer: Tracer, access: Access) -> tuple[Access, tuple[Axis, ...]]:
    """What a `sum` adds up, and over which axes."""
    given = arguments(access.node)
    source = given["self"]
    dims = {dim % value(source).ndim for dim in given.get("dim") or range(value(source).ndim)}
    kept = iter(index for dim, index in enumerate(access.index) if not (given.get("keepdim") and dim in dims))
    axes = {dim: tracer.axes(f"{access.node.name}:{dim}", shape(source)[dim]) for dim in sorted(dims)}
    index = tuple(Index.over(axes[dim]) if dim in dims else next(kept) for dim in range(value(source).ndim))
    return Access(source, index), tuple(axis for group in axes.values() for axis in group)


def _sum_of_products(tracer: Tracer, access: Access) -> Contraction | None:
    source = access.node.args[0]
    if not value(source).ndim or not access.dtype.is_floating_point:  # type: ignore[arg-type]
        return None
    terms, summed = summand(tracer, access)
    product = tracer.look(terms)
    if tracer.computed_by(product) != "mul" or not all(map(is_tensor, product.node.args)):
        return None
    left, right = (tracer.look(tracer.argument(product, argument)) for argument in product.node.args)
    return Contraction(left, right, summed)

"""`linear`, `matmul`, `bmm`, `einsum` and multiply-and-sum as one thing: a sum of products over labelled axes."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..graph import arguments, is_tensor, shape, value
from .access import Access, Axis, Index
from .tracer import Tracer

_MATRIX_PRODUCTS = frozenset({"linear", "matmul", "linalg_matmul", "mm", "bmm"})
_FUSED_SUMS = frozenset({"addmm", "baddbmm"})
CONTRACTIONS = _MATRIX_PRODUCTS | _FUSED_SUMS | {"einsum", "tensordot", "sum"}


@dataclass(frozen=True)
class Contraction:
    left: Access
    right: Access
    summed: tuple[Axis, ...]
    dtype: torch.dtype | None = None  # in which eager multiplies, if that is not the pattern's own

    @property
    def exceeds_fp16(self) -> bool:
        """Whether eager multiplies operands that fp16 may not hold."""
        return self.dtype not in (None, torch.float16) and {self.left.dtype, self.right.dtype} != {torch.float16}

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
    if name in _FUSED_SUMS:
        terms = as_fused_sum(tracer, access)
        return terms[0][1] if len(terms) == 1 and terms[0][0] == 1 and isinstance(terms[0][1], Contraction) else None
    if name == "sum":
        return _sum_of_products(tracer, access)
    given = arguments(access.node)
    operands = given["tensors"] if name == "einsum" else list(given.values())[:2]
    if len(operands) != 2 or given.get("bias") is not None:
        return None
    ranks = [value(operand).ndim for operand in operands]
    if name == "tensordot":
        equation = _tensordot_equation(ranks, given["dims_self"], given["dims_other"])
    else:
        equation = given["equation"] if name == "einsum" else _equation(name, *ranks)
    return _by_equation(tracer, access, equation, operands)


def as_fused_sum(tracer: Tracer, access: Access) -> list[tuple[float, Access | Contraction]]:
    """The product and the addend of a `linear` with a bias, an `addmm` or a `baddbmm`, each with its factor."""
    name = tracer.computed_by(access)
    if name not in _FUSED_SUMS and name != "linear":
        return []
    given = arguments(access.node)
    tensors = list(given.values())[:3]
    *operands, addend = tensors if name == "linear" else (*tensors[1:], tensors[0])
    alpha, beta = (tracer.constant(given.get(factor, 1)) for factor in ("alpha", "beta"))
    if addend is None or alpha is None or beta is None:
        return []
    product = _by_equation(tracer, access, _equation(name, *(value(operand).ndim for operand in operands)), operands)
    # With a factor of 0 the addend is not read, and may hold anything.
    return [(alpha, product), (beta, tracer.operand(access.index, addend))] if beta else [(alpha, product)]


def _tensordot_equation(ranks: list[int], left_dims: list[int], right_dims: list[int]) -> str:
    left, right = list(string.ascii_lowercase[: ranks[0]]), list(string.ascii_uppercase[: ranks[1]])
    for left_dim, right_dim in zip(left_dims, right_dims, strict=True):
        right[right_dim] = left[left_dim]
    kept = [letter for letter in left + right if (left + right).count(letter) == 1]
    return f"{''.join(left)},{''.join(right)}->{''.join(kept)}"


def _equation(name: str, left_rank: int, right_rank: int) -> str:
    row, column = "m" * (left_rank > 1), "n" * (right_rank > 1)
    return f"...k,{column}k->...{column}" if name == "linear" else f"...{row}k,...k{column}->...{row}{column}"


def _labels(subscripts: str, rank: int) -> list[Any]:
    """One label a dimension. Those under an ellipsis are numbered from its right, which is how they broadcast."""
    before, dots, after = subscripts.partition("...")
    return [*before, *reversed(range(rank - len(before) - len(after)) if dots else ()), *after]


def parse_equation(equation: str) -> tuple[list[str], str]:
    """The subscripts of an einsum's operands and of its result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    return inputs.split(","), output


def _by_equation(tracer: Tracer, access: Access, equation: str, operands: Sequence[fx.Node]) -> Contraction:
    inputs, output = parse_equation(equation)
    position = dict(zip(_labels(output, len(access.index)), access.index, strict=True))
    summed: list[Axis] = []
    found = []
    for subscripts, operand in zip(inputs, operands, strict=True):
        labelled = list(zip(_labels(subscripts, value(operand).ndim), shape(operand), strict=True))
        for label, size in labelled:
            if label not in position and size != 1:
                axes = tracer.axes(f"{access.node.name}:{label}", size)
                position[label] = Index.over(axes)
                summed += axes
        found.append(Access(operand, tuple(Index() if size == 1 else position[label] for label, size in labelled)))
    return Contraction(tracer.look(found[0]), tracer.look(found[1]), tuple(summed), access.dtype)


def summand(tracer: Tracer, access: Access) -> tuple[Access, tuple[Axis, ...]]:
    """What a `sum`, or another reduction, runs over, and along which axes."""
    given = arguments(access.node)
    source = given["self"]
    listed = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim")
    dims = {dim % value(source).ndim for dim in listed or range(value(source).ndim)}
    kept = iter(index for dim, index in enumerate(access.index) if not (given.get("keepdim") and dim in dims))
    axes = {dim: tracer.axes(f"{access.node.name}:{dim}", shape(source)[dim]) for dim in sorted(dims)}
    index = tuple(Index.over(axes[dim]) if dim in dims else next(kept) for dim in range(value(source).ndim))
    return Access(source, index), tuple(axis for group in axes.values() for axis in group)


def is_plain_sum(tracer: Tracer, access: Access) -> bool:
    """Whether a `sum` adds floats over some dimension, without first rounding them to a dtype that it is given."""
    terms = value(access.node.all_input_nodes[0])
    if not terms.ndim or not access.dtype.is_floating_point:
        return False
    return access.dtype in (terms.dtype, tracer.rounding) or access.dtype.itemsize > terms.dtype.itemsize


def _sum_of_products(tracer: Tracer, access: Access) -> Contraction | None:
    if not is_plain_sum(tracer, access):
        return None
    terms, summed = summand(tracer, access)
    product = tracer.look(terms)
    if tracer.computed_by(product) != "mul" or not all(map(is_tensor, product.node.args)):
        return None
    if not product.dtype.is_floating_point:
        return None
    left, right = (tracer.look(tracer.argument(product, argument)) for argument in product.node.args)
    return Contraction(left, right, summed, product.dtype)

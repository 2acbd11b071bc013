"""Sizes as sympy expressions, and proofs about them that add no guard."""

import functools
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .torch_internals import FloorDiv, evaluate_without_guards, example_values

# What a size that depends on data is taken to be, where an example is needed.
_UNKNOWN_SIZE = 64


def expression(size: Any) -> sympy.Expr:
    # A guard may hold a whole expression at 1. Other tensors then have a plain 1 for the same size.
    if isinstance(size, torch.SymInt) and size.node.hint == 1 and statically_known_true(size == 1):
        return sympy.Integer(1)
    return _cancelled(size.node.expr) if isinstance(size, (torch.SymInt, torch.SymFloat)) else sympy.sympify(size)


@functools.lru_cache(maxsize=4096)
def _cancelled(size: sympy.Expr) -> sympy.Expr:
    """torch leaves `s**2 // s` as it is, which a reshape gives where two sizes share a symbol."""
    if not size.has(FloorDiv):
        return size
    parts = list(map(_cancelled, size.args))
    is_exact = size.func is FloorDiv and (parts[0] / parts[1]).is_integer
    return parts[0] / parts[1] if is_exact else size.func(*parts)


def example_size(size: Any) -> int:
    """The size in the call that is being compiled."""
    if isinstance(size, torch.SymInt):
        return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)
    return size


class Prover:
    """Answers True only for what holds at every size that the graph's guards admit."""

    def __init__(self, shape_env: Any) -> None:
        self._shape_env = shape_env

    def holds(self, claim: Any) -> bool:
        if claim in (sympy.true, sympy.false) or self._shape_env is None:
            return claim == sympy.true
        return evaluate_without_guards(self._shape_env, claim) == sympy.true

    def example(self, size: sympy.Expr) -> int:
        """A likely value, to steer a search whose outcome is then proved."""
        if not size.is_Integer:
            size = size.xreplace(example_values(self._shape_env))
        return int(size.xreplace(dict.fromkeys(size.free_symbols, sympy.Integer(_UNKNOWN_SIZE))))

    def fix(self, symbol: sympy.Symbol) -> bool:
        """Adds a guard that holds `symbol` at its present value. False if it has none, or is held already."""
        present = example_values(self._shape_env).get(symbol)
        if present is None or self._shape_env.replace(symbol).is_Integer:
            return False
        self._shape_env.evaluate_expr(sympy.Eq(symbol, present))
        return bool(self._shape_env.replace(symbol).is_Integer)

    def hold_equal(self, a: sympy.Expr, b: sympy.Expr) -> bool:
        """Adds a guard that two symbolic sizes stay equal. False if they are not now, or one is a number."""
        if not (a.free_symbols and b.free_symbols):
            return False
        if (a - b).xreplace(example_values(self._shape_env)) != 0:
            return False
        self._shape_env.evaluate_expr(sympy.Eq(a, b))
        return self.equal(a, b)

    def equal(self, a: sympy.Expr, b: Any) -> bool:
        return a == b or self.holds(sympy.Eq(sympy.expand(a - b), 0))

    def at_most(self, a: Any, b: Any) -> bool:
        return self.holds(sympy.Ge(sympy.expand(b - a), 0))

    def quotient(self, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        """`a / b` if that is a whole number."""
        if a.is_Integer and b.is_Integer:
            return a // b if b and a % b == 0 else None
        ratio = sympy.expand(a / b)
        if not ratio.is_integer and not b.is_Atom:
            ratio = sympy.cancel(ratio)
        return ratio if ratio.is_integer else None

"""Multiply-adds per head of each way to run an attention, and the choices that follow from them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..ir.attention import Attention

QUERIES, KEYS, SELECTED = sympy.symbols("q s k", positive=True)
# A key gathered for one head feeds one row of a product, so memory traffic sets its price, not arithmetic.
_PER_HEAD_GATHER_PENALTY = 64
# The gathering kernel reaches about two thirds of the prefill kernel's rate.
_GATHER_PENALTY = sympy.Rational(3, 2)


class Widths(NamedTuple):
    latent: int
    content: int
    rope: int
    value: int

    @classmethod
    def of(cls, op: Attention) -> "Widths":
        return cls(int(op.latent_width), int(op.q.shape[-1]), int(op.rope_width), int(op.value_width))

    @property
    def projection(self) -> int:
        return self.latent * (self.content + self.value)


def _causal_pairs() -> sympy.Expr:
    return QUERIES * KEYS - QUERIES * (QUERIES - 1) / 2


def expanded_cost(widths: Widths) -> sympy.Expr:
    return KEYS * widths.projection + _causal_pairs() * (widths.content + widths.rope + widths.value)


def absorbed_cost(widths: Widths, pairs: sympy.Expr | None = None) -> sympy.Expr:
    pairs = _causal_pairs() if pairs is None else pairs
    return QUERIES * widths.projection + pairs * (2 * widths.latent + widths.rope)


def crossover(widths: Widths) -> sympy.Expr:
    """The number of queries from which expanding is cheaper, in a long context."""
    per_key = sympy.diff(expanded_cost(widths) - absorbed_cost(widths), KEYS)
    return min((root for root in sympy.solve(per_key, QUERIES)), default=sympy.oo)


@functools.cache
def _saving_by_absorbing(widths: Widths) -> Callable[[Any, Any], Any]:
    # Doubled, it has integer coefficients and takes symbolic sizes as well as numbers.
    saving = sympy.collect(sympy.expand(2 * (expanded_cost(widths) - absorbed_cost(widths))), KEYS)
    return sympy.lambdify((QUERIES, KEYS), saving)


def choose_form(op: Attention) -> str:
    """The cheaper form, or "auto" if that depends on sizes that are still symbolic. Adds no guard."""
    if op.form != "auto":
        return op.form
    if op.key_weight is None or op.batch_invariant:
        return "absorbed"
    queries = op.q.shape[1] if op.query_start_loc is None else op.q.shape[1] // max(1, op.sequence_count)
    # One query never gains from expanding, which is hard to see from a symbolic number of keys.
    if statically_known_true(queries <= 1):
        return "absorbed"
    saving = _saving_by_absorbing(Widths.of(op))(queries, op.capacity)
    if statically_known_true(saving >= 0):
        return "absorbed"
    return "expanded" if statically_known_true(saving < 0) else "auto"


@functools.cache
def _saving_by_gathering(widths: Widths, per_head: bool) -> Callable[[int, int, int], float]:
    if per_head:
        # A tile of the dense kernel costs the same however few of its 64 rows are queries.
        saving = _causal_pairs() + 64 * KEYS - _PER_HEAD_GATHER_PENALTY * QUERIES * SELECTED
    else:
        saving = expanded_cost(widths) - absorbed_cost(widths, _GATHER_PENALTY * QUERIES * SELECTED)
    return sympy.lambdify((QUERIES, KEYS, SELECTED), saving)


def gathering_is_cheaper(widths: Widths, per_head: bool, queries: int, keys: int, selected: int) -> bool:
    """Whether to gather the selected rows, or to run the dense kernel and mask the others."""
    return queries <= 1 or _saving_by_gathering(widths, per_head)(queries, max(keys, queries), min(selected, keys)) >= 0

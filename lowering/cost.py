"""The cost per head of each way to run an attention, and the choices that follow from it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..ir.attention import Attention

QUERIES, KEYS, SELECTED = sympy.symbols("q s k", positive=True)
# A key gathered for one head feeds one row of a product, so memory traffic sets its price, not arithmetic.
_PER_HEAD_GATHER_PENALTY = 64


class Prices(NamedTuple):
    """The time of a multiply-add in each kind of work. Whole numbers, so that symbolic sizes can be compared."""

    expansion: int
    expanded: int
    masked: int
    absorption: int
    absorbed: int
    gathered: int


EQUAL = Prices(1, 1, 1, 1, 1, 1)
# In tenths of a femtosecond, on an H200. `benchmarks/costs.py` fits them; the first three are scaled from its fit.
MEASURED = Prices(expansion=29, expanded=29, masked=31, absorption=174, absorbed=26, gathered=25)
# Packed weights or latents are expanded by the portable kernel, which costs so much more.
_UNPACKING = 17


class Widths(NamedTuple):
    latent: int
    content: int
    rope: int
    value: int
    packed: bool = False

    @classmethod
    def of(cls, op: Attention) -> "Widths":
        packed = bool(op.weight_format) or op.cache.itemsize == 1
        return cls(int(op.latent_width), int(op.q.shape[-1]), int(op.rope_width), int(op.value_width), packed)

    @property
    def projection(self) -> int:
        return self.latent * (self.content + self.value)


def _causal_pairs() -> sympy.Expr:
    return QUERIES * KEYS - QUERIES * (QUERIES - 1) / 2


def expanded_cost(widths: Widths, prices: Prices, sparse: bool = False) -> sympy.Expr:
    attention = _causal_pairs() * (widths.content + widths.rope + widths.value)
    expansion = prices.expansion + _UNPACKING * widths.packed
    return expansion * KEYS * widths.projection + (prices.masked if sparse else prices.expanded) * attention


def absorbed_cost(widths: Widths, prices: Prices, sparse: bool = False) -> sympy.Expr:
    pairs = prices.gathered * QUERIES * SELECTED if sparse else prices.absorbed * _causal_pairs()
    return prices.absorption * QUERIES * widths.projection + pairs * (2 * widths.latent + widths.rope)


def _saving(widths: Widths, prices: Prices, sparse: bool = False) -> sympy.Expr:
    return expanded_cost(widths, prices, sparse) - absorbed_cost(widths, prices, sparse)


def crossover(widths: Widths, prices: Prices = EQUAL) -> sympy.Expr:
    """The number of queries from which expanding is cheaper, in a long context."""
    per_key = sympy.diff(_saving(widths, prices), KEYS)
    return min((root for root in sympy.solve(per_key, QUERIES)), default=sympy.oo)


@functools.cache
def _saving_by_absorbing(widths: Widths) -> Callable[[Any, Any], Any]:
    # Doubled, it has integer coefficients and takes symbolic sizes as well as numbers.
    saving = sympy.collect(sympy.expand(2 * _saving(widths, MEASURED)), KEYS)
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
        saving = _saving(widths, MEASURED, sparse=True)
    return sympy.lambdify((QUERIES, KEYS, SELECTED), saving)


def gathering_is_cheaper(widths: Widths, per_head: bool, queries: int, keys: int, selected: int) -> bool:
    """Whether to gather the selected rows, or to run the dense kernel and mask the others."""
    return queries <= 1 or _saving_by_gathering(widths, per_head)(queries, max(keys, queries), min(selected, keys)) >= 0

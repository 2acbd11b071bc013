"""Takes scores and masks apart: products, soft cap, biases, and the conditions under which a key is visible."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from ..graph import Decline, arguments
from .access import Access, Axis
from .contraction import Contraction, as_contraction, scaled
from .materialise import Group, Materialiser
from .tracer import Tracer

# Models hide a key by -inf, by their dtype's minimum or by a constant such as -1e4. Against any score a model
# produces, each has a weight of exactly 0.
HIDING_SCORE = -1e4
_DROWNING_SCORE = -1e30


class Condition(NamedTuple):
    """A key is visible only where `access` is nonzero or, if not `truth`, where it is zero."""

    access: Access
    truth: bool = True


@dataclass
class Scores:
    """`cap * tanh(products / cap) + biases`, or `products + biases`, at the keys that meet every condition."""

    products: list[tuple[float, Contraction]] = field(default_factory=list)
    softcap: float | None = None
    biases: list[tuple[float, Access]] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    fills: list[float] = field(default_factory=list)  # the values that hide keys
    graded_fills: bool = False  # some fill is added to the scores, and too small to drown them


def parse_scores(tracer: Tracer, access: Access, products: bool = True) -> Scores:
    """Without `products`, `access` is an additive mask and contractions in it are biases like any other."""
    scores = Scores()
    _Parser(tracer, scores, products).add(access, 1.0)
    return scores


def parse_mask(tracer: Tracer, access: Access) -> Scores:
    if access.dtype == torch.bool:
        return Scores(conditions=list(conjuncts(tracer, Condition(access))))
    return parse_scores(tracer, access, products=False)


def conjuncts(tracer: Tracer, condition: Condition) -> Iterator[Condition]:
    """Simpler conditions that hold together exactly where `condition` does."""
    access, truth = tracer.look(condition.access), condition.truth
    name = tracer.computed_by(access).strip("_").removeprefix("bitwise_").removeprefix("logical_")
    constant = tracer.constant(access)
    if constant is not None and bool(constant) == truth:
        return
    operands = (
        [tracer.argument(access, a) for a in access.node.args] if name in _LOGIC and access.dtype == torch.bool else []
    )
    if operands and all(isinstance(operand, Access) for operand in operands):
        if name == "not":
            yield from conjuncts(tracer, Condition(operands[0], not truth))
            return
        if name in (("and", "mul") if truth else ("or",)):
            for operand in operands:
                yield from conjuncts(tracer, Condition(operand, truth))
            return
    if operands and name in ("eq", "ne") and tracer.constant(operands[1]) == 0 and operands[0].dtype == torch.bool:
        yield from conjuncts(tracer, Condition(operands[0], truth == (name == "ne")))
    elif operands and name == "masked_fill" and tracer.constant(operands[2]) == float(not truth):
        yield from conjuncts(tracer, Condition(operands[0], truth))
        yield from conjuncts(tracer, Condition(operands[1], False))
    else:
        yield Condition(access, truth)


_LOGIC = ("not", "and", "or", "mul", "eq", "ne", "masked_fill")


@dataclass
class _Parser:
    tracer: Tracer
    scores: Scores
    with_products: bool

    def add(self, access: Access, factor: float) -> None:
        multiplier, access = scaled(self.tracer, access)
        factor *= multiplier
        name = self.tracer.computed_by(access)
        if self.tracer.constant(access) == 0:
            return
        if name == "add" and self._add_both(access, factor):
            return
        if name in ("masked_fill", "where") and self._add_masked(access, factor):
            return
        if self.with_products and (product := as_contraction(self.tracer, access)):
            if self.scores.softcap is not None:
                raise Decline("only some of the products are under the soft cap")
            self.scores.products.append((factor, product))
        elif not (self.with_products and name == "tanh" and self._add_capped(access, factor)):
            self.scores.biases.append((factor, access))

    def _add_both(self, access: Access, factor: float) -> bool:
        first, second = (self.tracer.argument(access, argument) for argument in access.node.args[:2])
        alpha = self.tracer.constant(arguments(access.node).get("alpha", 1))
        if not isinstance(second, Access) or alpha is None or not access.dtype.is_floating_point:
            return False
        self.add(first, factor)
        self.add(second, factor * alpha)
        return True

    def _add_masked(self, access: Access, factor: float) -> bool:
        operands: list[Any] = [self.tracer.argument(access, argument) for argument in access.node.args]
        if len(operands) != 3:
            return False
        test, chosen, other = (operands[i] for i in ((0, 1, 2) if "condition" in arguments(access.node) else (1, 2, 0)))
        for hidden, kept, truth in ((other, chosen, True), (chosen, other, False)):
            fill = self.tracer.constant(hidden)
            hides = fill is not None and min(fill, fill * factor) <= HIDING_SCORE and fill * factor <= HIDING_SCORE / 16
            if fill is not None and hides and (isinstance(kept, Access) or self.tracer.constant(kept) == 0):
                self.scores.conditions += conjuncts(self.tracer, Condition(test, truth))
                self.scores.fills.append(fill * factor)
                self.scores.graded_fills |= self.tracer.constant(kept) == 0 and fill * factor > _DROWNING_SCORE
                if isinstance(kept, Access):
                    self.add(kept, factor)
                return True
        return False

    def _add_capped(self, access: Access, factor: float) -> bool:
        inner = parse_scores(self.tracer, self.tracer.argument(access, access.node.args[0]))
        if not inner.products:
            return False
        if inner.biases or inner.conditions or inner.softcap or self.scores.products or not 0 < factor < math.inf:
            raise Decline("the tanh on the scores is not a plain soft cap of the products")
        self.scores.softcap = factor
        self.scores.products = [(factor * multiplier, product) for multiplier, product in inner.products]
        return True


def emit_mask(build: Materialiser, scores: Scores, rows: Sequence[Group], key: Sequence[Axis]) -> fx.Node | None:
    """The conditions and biases of `scores` as one mask over `rows` and `key`, broadcast along `rows` if it can be."""

    def tensor(access: Access) -> fx.Node:
        return build.tensor(access, *rows, key, broadcast=True)

    mask = bias = None
    for access, truth in scores.conditions:
        term = build.cast(tensor(access), torch.bool)
        term = term if truth else build.logical_not(term)
        mask = term if mask is None else build.logical_and(mask, term)
    for factor, access in scores.biases:
        term = tensor(access) if access.dtype.is_floating_point else build.cast(tensor(access), torch.float32)
        term = term if factor == 1 else build.mul(term, factor)
        bias = term if bias is None else build.add(bias, term)
    if bias is not None:
        mask = bias if mask is None else build.where(mask, bias, -math.inf)
    return None if mask is None else build.spanning(mask, key)

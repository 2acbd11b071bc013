"""Takes scores and masks apart: products, soft cap, biases, and the conditions under which a key is visible."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from ..graph import Decline, arguments
from .access import Access, Axis, Gain
from .arithmetic import as_gained, as_sum, scaled
from .contraction import Contraction, as_contraction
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


class Product(NamedTuple):
    """`factor * product(gains) * contraction`. No gain depends on the key."""

    factor: float
    contraction: Contraction
    gains: tuple[Gain, ...] = ()


@dataclass
class Scores:
    """`cap * tanh(products / cap) + biases`, or `products + biases`, at the keys that meet every condition."""

    products: list[Product] = field(default_factory=list)
    softcap: float | None = None
    biases: list[tuple[float, Access]] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    fills: list[float] = field(default_factory=list)  # the values that hide keys
    graded_fills: bool = False  # some fill is added to the scores, and too small to drown them

    @property
    def is_plain(self) -> bool:
        """Whether there is nothing but products."""
        return not (self.biases or self.conditions or self.fills or self.softcap)


def parse_scores(tracer: Tracer, access: Access, key: Sequence[Axis]) -> Scores:
    parser = _Parser(tracer, key)
    parser.add(access, 1.0)
    return parser.scores


def parse_mask(tracer: Tracer, access: Access) -> Scores:
    """In an additive mask, a contraction is a bias like any other."""
    if access.dtype == torch.bool:
        return Scores(conditions=list(conjuncts(tracer, Condition(access))))
    parser = _Parser(tracer, None)
    parser.add(access, 1.0)
    return parser.scores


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


def _indicator(tracer: Tracer, access: Access) -> tuple[float, Condition] | None:
    """For numbers made from a bool tensor, as in `(1 - visible) * -1e9`: the one that is not 0, and where 0 is."""
    name = tracer.computed_by(access)
    if name not in ("to", "_to_copy", "type_as", "mul", "rsub"):
        return None
    first = tracer.look(tracer.argument(access, access.node.args[0]))
    other = tracer.constant(tracer.argument(access, access.node.args[1])) if name in ("mul", "rsub") else 1.0
    if name == "rsub":
        inner = _indicator(tracer, first) if other == 1 and arguments(access.node)["alpha"] == 1 else None
        return (1.0, Condition(inner[1].access, not inner[1].truth)) if inner and inner[0] == 1 else None
    return (other, Condition(first, False)) if other and first.dtype == torch.bool else None


@dataclass
class _Parser:
    tracer: Tracer
    key: Sequence[Axis] | None  # None where no products are sought
    scores: Scores = field(default_factory=Scores)

    def add(self, term: Access | Contraction, factor: float) -> None:
        if isinstance(term, Contraction):
            self._add_products([Product(factor, term)])
            return
        multiplier, access = scaled(self.tracer, term)
        factor *= multiplier
        if self.tracer.constant(access) == 0:
            return
        parts = as_sum(self.tracer, access)
        if parts and (self.key is not None or all(isinstance(part, Access) for _, part in parts)):
            for multiplier, part in parts:
                self.add(part, factor * multiplier)
        elif not (self._add_hiding(access, factor) or self._add_product(access, factor)):
            self.scores.biases.append((factor, access))

    def _add_products(self, products: list[Product]) -> None:
        if self.scores.softcap is not None:
            raise Decline("only some of the products are under the soft cap")
        self.scores.products += products

    def _add_product(self, access: Access, factor: float) -> bool:
        if (key := self.key) is None:
            return False
        if (product := as_contraction(self.tracer, access)) is not None:
            self.add(product, factor)
            return True
        if self.tracer.computed_by(access) == "tanh":
            return self._add_capped(
                parse_scores(self.tracer, self.tracer.argument(access, access.node.args[0]), key), factor
            )
        if (gained := as_gained(self.tracer, access, key)) is None:
            return False
        inner = parse_scores(self.tracer, gained[0], key)
        if not inner.products:
            return False
        if not inner.is_plain:
            raise Decline("its scores are scaled by a tensor after they are masked or capped")
        self._add_products([Product(factor * p.factor, p.contraction, (*p.gains, gained[1])) for p in inner.products])
        return True

    def _add_hiding(self, access: Access, factor: float) -> bool:
        if self.tracer.computed_by(access) in ("masked_fill", "where"):
            return self._add_masked(access, factor)
        found = _indicator(self.tracer, access)
        # An infinite factor makes NaN of the zeros.
        if found is None or not -math.inf < (fill := factor * found[0]) <= HIDING_SCORE:
            return False
        self._hide(found[1], fill, added=True)
        return True

    def _hide(self, visible: Condition, fill: float, added: bool) -> None:
        self.scores.conditions += conjuncts(self.tracer, visible)
        self.scores.fills.append(fill)
        self.scores.graded_fills |= added and fill > _DROWNING_SCORE

    def _add_masked(self, access: Access, factor: float) -> bool:
        operands: list[Any] = [self.tracer.argument(access, argument) for argument in access.node.args]
        if len(operands) != 3:
            return False
        test, chosen, other = (operands[i] for i in ((0, 1, 2) if "condition" in arguments(access.node) else (1, 2, 0)))
        for hidden, kept, truth in ((other, chosen, True), (chosen, other, False)):
            fill = self.tracer.constant(hidden)
            hides = fill is not None and min(fill, fill * factor) <= HIDING_SCORE and fill * factor <= HIDING_SCORE / 16
            if fill is not None and hides and (isinstance(kept, Access) or self.tracer.constant(kept) == 0):
                self._hide(Condition(test, truth), fill * factor, added=self.tracer.constant(kept) == 0)
                if isinstance(kept, Access):
                    self.add(kept, factor)
                return True
        return False

    def _add_capped(self, inner: Scores, factor: float) -> bool:
        if not inner.products:
            return False
        if not inner.is_plain or self.scores.products or not 0 < factor < math.inf:
            raise Decline("the tanh on the scores is not a plain soft cap of the products")
        self.scores.softcap = factor
        self.scores.products = [product._replace(factor=factor * product.factor) for product in inner.products]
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

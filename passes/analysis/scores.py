"""Takes scores and masks apart: products, soft cap, biases, and the conditions under which a key is visible.

Only -inf and a dtype's minimum hide a key. What holds neither a product nor such a value is one bias, which the
model's own ops go on computing.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from ...ir.checks import FLOATS
from ...ir.reader import hiding_threshold
from ..graph import Decline, is_size, op_name, value
from .access import Access, Axis, ScaleFactor
from .arithmetic import MOST_STEPS, as_branches, as_scaled_by_tensor, as_sum, look_exactly, scaled
from .biases import Bias, Fill, emit_expression, in_float32, sum_of, terms_of
from .conditions import Condition, as_two_valued, conjuncts, emit_conditions
from .constants import held_in
from .contraction import Contraction, as_contraction
from .materialise import Group, Materialiser
from .tracer import Tracer

# A higher fill is no mask: its keys count about as much as the others.
_HIGHEST_FILL = -100.0
_DROWNING_SCORE = -1e30


class Product(NamedTuple):
    """`factor * product(scale_factors) * contraction`. No scale factor depends on the key."""

    factor: float
    contraction: Contraction
    scale_factors: tuple[ScaleFactor, ...] = ()


@dataclass(frozen=True)
class Scores:
    """`cap * tanh(products / cap) + bias`, or `products + bias`, at the keys that meet every condition.

    Some of those conditions may be `unfilled` too. A key that fails one of these has a finite fill in place of its
    products, so it still counts, with the score `without_products`.
    """

    products: tuple[Product, ...] = ()
    sought: tuple[tuple[float, Access], ...] = ()  # in a mask, the term that stands for the products, and its factor
    softcap: float | None = None
    bias: Bias | None = None
    conditions: tuple[Condition, ...] = ()
    fills: tuple[float, ...] = ()  # the values that hide keys
    graded_fills: bool = False  # some fill is added to the scores, and too small to drown them
    regrouped: bool = False  # the model adds the terms of `bias` to the products one by one
    unfilled: tuple[Condition, ...] = ()
    without_products: Bias | None = None  # every key's score, if its products were 0

    @property
    def has_products(self) -> bool:
        return bool(self.products or self.sought)

    @property
    def is_plain(self) -> bool:
        """Whether there is nothing but products."""
        return not (self.bias or self.conditions or self.fills or self.unfilled or self.softcap)


def parse_scores(tracer: Tracer, access: Access, key: Sequence[Axis]) -> Scores:
    parser = _Parser(tracer, key)
    scores = parser.parse(access, 1.0)
    multiplied = parser.multiplied
    if len(set(multiplied)) < len(multiplied) or _is_computed_from(scores.bias, {each.node for each in multiplied}):
        raise Decline("its scores are added to a tensor that is computed from them")
    return scores


def _is_computed_from(bias: Bias | None, scores: Collection[fx.Node]) -> bool:
    """Then the two may cancel exactly in the model, whereas an op's scores would leave their rounding behind."""
    pending, seen = [term.node for term in terms_of(bias)] if scores else [], set()
    while pending:
        if (node := pending.pop()) in scores:
            return True
        takes_no_values = op_name(node).startswith("new_") or op_name(node).endswith("_like") or is_size(node)
        if node not in seen and node > min(scores) and not takes_no_values:
            seen.add(node)
            pending += node.all_input_nodes
    return False


def parse_mask(tracer: Tracer, access: Access, seeks: Callable[[Access], bool] | None = None) -> Scores:
    """In an additive mask, a contraction is a bias like any other. The first term that `seeks` accepts is set apart."""
    if access.dtype == torch.bool:
        return Scores(conditions=tuple(conjuncts(tracer, Condition(access))))
    return _Parser(tracer, None, seeks).parse(access, 1.0)


class _Scaling(NamedTuple):
    """A tensor is multiplied by `inner`, held in `dtype`, and multiplied by `outer` on its way into the scores."""

    inner: float
    dtype: torch.dtype
    outer: float

    @property
    def factor(self) -> float:
        return self.inner * self.outer

    def hiding_score(self, fill: float) -> float | None:
        """The score that `fill` becomes, if it hides a key."""
        held = held_in(fill * self.inner, self.dtype) if self.dtype in FLOATS else None
        if held is None or not held * self.outer <= torch.finfo(self.dtype).min:
            return None
        return held_in(held * self.outer, self.dtype) if abs(held) >= torch.finfo(self.dtype).max else None


@dataclass
class _Parser:
    """Any term may stay whole, as a bias. So each node is opened at most once, and only to a certain depth."""

    tracer: Tracer
    key: Sequence[Axis] | None  # None where no products are sought
    seeks: Callable[[Access], bool] | None = None
    opened: set[fx.Node] = field(default_factory=set)
    multiplied: list[Access] = field(default_factory=list)
    depth: int = 0

    def parse(self, term: Access | Contraction, factor: float) -> Scores:
        """`factor` is what multiplies `term` later. It is applied to products and fills, and not to biases."""
        if isinstance(term, Contraction):
            return Scores(products=(Product(factor, term),))
        whole = look_exactly(self.tracer, term)
        multiplier, access = scaled(self.tracer, whole, furthest=math.inf)
        if self.tracer.constant(access) == 0 and math.isfinite(multiplier):
            return Scores()
        self.depth += 1
        found = self._open(access, _Scaling(multiplier, whole.dtype, factor)) if self.depth < MOST_STEPS else None
        self.depth -= 1
        if found is None or not (found.has_products or found.conditions):
            return Scores(bias=whole, without_products=whole)
        if not found.has_products:
            bias = sum_of([(multiplier, found.bias)], whole.dtype)
            return dataclasses.replace(found, bias=bias, without_products=whole)
        dtype = torch.promote_types(whole.dtype, access.dtype)
        bias, rest = (sum_of([(multiplier, part)], dtype) for part in (found.bias, found.without_products))
        return dataclasses.replace(found, bias=bias, without_products=rest)

    def _open(self, access: Access, scaling: _Scaling) -> Scores | None:
        tracer, factor = self.tracer, scaling.factor
        if self.key is not None and (product := as_contraction(tracer, access)) is not None:
            self.multiplied.append(access)
            return self.parse(product, factor)
        if access.node in self.opened or not access.dtype.is_floating_point:
            return None
        self.opened.add(access.node)
        parts = as_sum(tracer, access)
        if parts and self.key is not None and any(isinstance(part, Contraction) for _, part in parts):
            self.multiplied.append(access)
        if parts and (self.key is not None or all(isinstance(part, Access) for _, part in parts)):
            return _added([(alpha, self.parse(part, factor * alpha)) for alpha, part in parts], access.dtype)
        if tracer.computed_by(access) in ("masked_fill", "where"):
            return self._masked(access, scaling)
        if (found := as_two_valued(tracer, access)) is not None:
            score = scaling.hiding_score(found[0])
            # A factor that is infinite, once it is applied, makes NaN of the zeros.
            is_finite = abs(scaling.inner) <= torch.finfo(torch.promote_types(access.dtype, torch.float32)).max
            return self._hidden(Scores(), found[1], score) if score is not None and is_finite else None
        if self.seeks is not None and self.seeks(access):
            self.seeks = None
            return Scores(sought=((factor, access),))
        if self.key is not None and tracer.computed_by(access) == "tanh":
            return _capped(self.parse(tracer.argument(access, access.node.args[0]), 1.0), factor)
        if self.key is not None and (scaled_by := as_scaled_by_tensor(tracer, access, self.key)) is not None:
            return _scaled_by(self.parse(scaled_by[0], factor), scaled_by[1])
        return None

    def _masked(self, access: Access, scaling: _Scaling) -> Scores | None:
        if (branches := as_branches(self.tracer, access)) is None:
            return None
        test, chosen, other = branches
        for filled, kept, truth in ((other, chosen, True), (chosen, other, False)):
            fill = held_in(self.tracer.constant(filled), access.dtype)
            if fill is None or not fill * scaling.factor <= _HIGHEST_FILL:
                continue
            if not isinstance(kept, Access) and self.tracer.constant(kept) != 0:
                continue
            inner = self.parse(kept, scaling.factor) if isinstance(kept, Access) else Scores()
            visible = Condition(test, truth)
            inner = dataclasses.replace(
                inner,
                bias=sum_of([(1.0, inner.bias)], access.dtype),
                without_products=Fill(visible, inner.without_products, fill, access.dtype),
            )
            if (score := scaling.hiding_score(fill)) is not None:
                return self._hidden(inner, visible, score)
            if not inner.has_products:
                return None
            parts = tuple(conjuncts(self.tracer, visible))
            return dataclasses.replace(inner, conditions=parts + inner.conditions, unfilled=parts + inner.unfilled)
        return None

    def _hidden(self, scores: Scores, visible: Condition, score: float) -> Scores:
        return dataclasses.replace(
            scores,
            conditions=(*conjuncts(self.tracer, visible), *scores.conditions),
            fills=(score, *scores.fills),
            graded_fills=scores.graded_fills or (not scores.has_products and score > _DROWNING_SCORE),
        )


def _added(parts: list[tuple[float, Scores]], dtype: torch.dtype) -> Scores:
    every = [part for _, part in parts]
    with_products = [part for part in every if part.has_products]
    if len(with_products) > 1 and any(part.softcap for part in with_products):
        raise Decline("only some of the products are under the soft cap")
    if len(with_products) > 1 and any(part.unfilled for part in with_products):
        raise Decline("a finite fill replaces its products one at a time; mask their sum")

    def joined(name: str) -> tuple[Any, ...]:
        return tuple(item for part in every for item in getattr(part, name))

    return Scores(
        products=joined("products"),
        sought=joined("sought"),
        softcap=next((part.softcap for part in with_products), None),
        bias=sum_of([(alpha, part.bias) for alpha, part in parts], dtype),
        conditions=joined("conditions"),
        fills=joined("fills"),
        graded_fills=any(part.graded_fills for part in every),
        regrouped=any(part.regrouped for part in every)
        or (bool(with_products) and sum(part.bias is not None for part in every) > 1),
        unfilled=joined("unfilled"),
        without_products=sum_of([(alpha, part.without_products) for alpha, part in parts], dtype),
    )


def _capped(inner: Scores, cap: float) -> Scores | None:
    if not inner.products:
        return None
    if not inner.is_plain or not 0 < cap < math.inf:
        raise Decline("the tanh on the scores is not a plain soft cap of the products")
    return Scores(products=tuple(p._replace(factor=cap * p.factor) for p in inner.products), softcap=cap)


def _scaled_by(inner: Scores, scale_factor: ScaleFactor) -> Scores | None:
    if not inner.products:
        return None
    if not inner.is_plain:
        raise Decline("its scores are scaled by a tensor after they are masked or capped")
    return Scores(
        products=tuple(
            product._replace(scale_factors=(*product.scale_factors, scale_factor)) for product in inner.products
        )
    )


def emit_mask(build: Materialiser, scores: Scores, rows: Sequence[Group], key: Sequence[Axis]) -> fx.Node | None:
    """The conditions and bias of `scores` as one mask over `rows` and `key`, broadcast along `rows` if it can be."""
    mask = emit_conditions(build, scores.conditions, *rows, key)
    if scores.bias is not None:
        bias = emit_expression(build, scores.bias, *rows, key)
        if scores.regrouped and value(bias).dtype in (torch.float16, torch.bfloat16):
            # The op adds the products in fp32. A large term must not round away a small one and leave them alone.
            hidden = build.le(bias, hiding_threshold(value(bias).dtype))
            bias = build.masked_fill(emit_expression(build, in_float32(scores.bias), *rows, key), hidden, -math.inf)
        bias = bias if value(bias).dtype in FLOATS else build.cast(bias, torch.float32)
        mask = bias if mask is None else build.where(mask, bias, -math.inf)
    return None if mask is None else build.spanning(mask, key)

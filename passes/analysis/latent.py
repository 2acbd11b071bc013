"""Proves that an attention's keys and values are linear in one latent, apart from a part that all heads share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import sympy

from ...ir import op_class
from ..graph import Decline, op_name
from .access import ZERO, Access, Axis, Index, ScaleFactor
from .arithmetic import scaled
from .contraction import CONTRACTIONS, Contraction
from .lineage import origin
from .projection import Projection, as_projection, same_rows
from .softmax_attention import SoftmaxAttention
from .tracer import Tracer
from .views import CONCATENATIONS, GATHERS, VIEWS


class ExpandedCache(Decline):
    """The latent is gone before the cache is written."""


class Term(NamedTuple):
    """`factor * product(scale_factors) * sum over width of query * key`."""

    factor: float
    query: Access
    key: Access
    width: Axis
    scale_factors: tuple[ScaleFactor, ...]
    exceeds_fp16: bool = False

    def part(self, tracer: Tracer, start: sympy.Expr, size: sympy.Expr) -> "Term":
        axis = Axis(f"{self.width.label}[{start}:]", size)
        shifted = {self.width: Index.over([axis]).plus(start)}
        multiplier, key = scaled(tracer, self.key.substitute(shifted))
        query = tracer.look(self.query.substitute(shifted))
        return self._replace(factor=self.factor * multiplier, query=query, key=key, width=axis)


@dataclass
class Latent:
    rows: Access  # [batch, key, width]
    width: Axis
    content: Term
    rope: Term | None
    keys: Projection | None  # each is None where the model has absorbed it itself
    values: Projection | None


def terms_of(tracer: Tracer, attention: SoftmaxAttention) -> Iterator[Term]:
    if not attention.scores.products:
        raise Decline("its scores are not a product of queries and keys, with a scale, a soft cap or a mask")
    for factor, product, scale_factors in attention.scores.products:
        if len(product.summed) != 1:
            raise Decline("a product of queries and keys does not run over exactly one axis")
        # With a single key there is no key axis to tell by. Keys never vary along more axes than queries then.
        sides = product.ordered_by(attention.key) if attention.key else _narrower_first(product)
        if sides is None:
            raise Decline("both sides of a product in its scores depend on the key")
        multiplier, key = scaled(tracer, sides[0])
        yield Term(factor * multiplier, sides[1], key, product.summed[0], scale_factors, product.exceeds_fp16)


def _narrower_first(product: Contraction) -> tuple[Access, Access]:
    left_is_narrower = len(product.left.axes) < len(product.right.axes)
    return (product.left, product.right) if left_is_narrower else (product.right, product.left)


def find_latent(tracer: Tracer, attention: SoftmaxAttention) -> Latent:
    terms = list(terms_of(tracer, attention))
    if len(attention.feature) == 1:
        found = _split_terms(tracer, terms, attention.key, attention.value, attention.feature[0], None)
        if found is not None:
            return found
    values = as_projection(tracer, attention.value, attention.feature, attention.key)
    if values is None:
        raise _why_not_projected(attention.value)
    found = _split_terms(tracer, terms, attention.key, values.rows, values.width, values)
    if found is None:
        raise Decline("its keys are not a plain projection of the latent that its values come from")
    return found


def _why_not_projected(values: Access) -> Decline:
    name, source = op_name(values.node), origin(values.node)
    # The tracer stops where pages are flattened into keys. Our own ops gather a cache's shards or decode its pages.
    gathered = op_name(source) in GATHERS or op_class(source)
    if gathered or name in CONCATENATIONS or name.endswith("_") or values.node.op == "placeholder":
        return ExpandedCache(
            "it gets expanded keys and values, from its cache or across a graph break, not the latent; "
            "cache the latent or, in place of a checkpoint's remote code, load it with latentc.from_pretrained"
        )
    if name in VIEWS - {"getitem"} or name in CONTRACTIONS:
        return Decline(
            f"its values pass through a {name} that rounds them, reorders them or reads memory that changes later"
        )
    if name in ("", "getitem") or name.startswith(("_", "empty", "new_empty")):
        return Decline(
            "its up-projection is an opaque kernel, which may round its input; "
            "load a quantised checkpoint with latentc.from_pretrained, or quantise weights only"
        )
    return Decline(f"its values come from {name}, not from a projection of one latent that is the same for every key")


def _split_terms(
    tracer: Tracer, terms: list[Term], key: tuple[Axis, ...], rows: Access, width: Axis, values: Projection | None
) -> Latent | None:
    """Finds the one run of the keys that comes from the latent `rows`. What is left is the rope part."""
    for term in terms:
        for start, size in [*tracer.pieces(term.key, term.width), *_within_one_buffer(term, rows, width)]:
            content, keys = term.part(tracer, start, size), None
            if not same_rows(tracer, content.key, content.width, rows, width):
                keys = as_projection(tracer, content.key, [content.width], key, of=(rows, width))
                if keys is None:
                    continue
            rest = [(term, ZERO, start), (term, start + size, term.width.size - start - size)]
            rest += [(other, ZERO, other.width.size) for other in terms if other is not term]
            ropes = [whole.part(tracer, first, count) for whole, first, count in rest if count != 0]
            if len(ropes) > 1:
                raise Decline("its keys have more than one part besides the projected latent")
            return Latent(rows, width, content, next(iter(ropes), None), keys, values)
    return None


def _within_one_buffer(term: Term, rows: Access, width: Axis) -> Iterator[tuple[sympy.Expr, sympy.Expr]]:
    """Where the latent lies in keys that are whole rows of the same tensor."""
    if term.key.node is rows.node:
        for whole, part in zip(term.key.index, rows.index, strict=True):
            start = part.offset - whole.offset
            if (
                term.width in whole.axes
                and start.is_nonnegative
                and (term.width.size - start - width.size).is_nonnegative
            ):
                yield start, width.size

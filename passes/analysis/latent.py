"""Proves that an attention's keys and values are linear in one latent, apart from a part that all heads share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import sympy

from ..graph import Decline, op_name, storages
from .access import ZERO, Access, Axis, Index, size_of
from .contraction import CONTRACTIONS, Contraction, as_contraction, scaled
from .lineage import projected_from
from .softmax_attention import SoftmaxAttention
from .tracer import Tracer
from .views import CONCATENATIONS, VIEWS


class Term(NamedTuple):
    """`factor * sum over width of query * key`."""

    factor: float
    query: Access
    key: Access
    width: Axis

    def part(self, tracer: Tracer, start: sympy.Expr, size: sympy.Expr) -> "Term":
        axis = Axis(f"{self.width.label}[{start}:]", size)
        shifted = {self.width: Index.over([axis]).plus(start)}
        multiplier, key = scaled(tracer, self.key.substitute(shifted))
        return Term(self.factor * multiplier, tracer.look(self.query.substitute(shifted)), key, axis)


@dataclass
class Latent:
    rows: Access  # [batch, key, width]
    width: Axis
    content: Term
    rope: Term | None
    key_weight: Access | None  # both are None where the model has absorbed them itself
    value_weight: Access | None


def terms_of(tracer: Tracer, attention: SoftmaxAttention) -> Iterator[Term]:
    if not attention.scores.products:
        raise Decline("its scores are not a product of queries and keys, with a scale, a soft cap or a mask")
    for factor, product in attention.scores.products:
        if len(product.summed) != 1:
            raise Decline("a product of queries and keys does not run over exactly one axis")
        # With a single key there is no key axis to tell by. Keys never vary along more axes than queries then.
        sides = product.ordered_by(attention.key) if attention.key else _narrower_first(product)
        if sides is None:
            raise Decline("both sides of a product in its scores depend on the key")
        multiplier, key = scaled(tracer, sides[0])
        yield Term(factor * multiplier, sides[1], key, product.summed[0])


def _narrower_first(product: Contraction) -> tuple[Access, Access]:
    left_is_narrower = len(product.left.axes) < len(product.right.axes)
    return (product.left, product.right) if left_is_narrower else (product.right, product.left)


def find_latent(tracer: Tracer, attention: SoftmaxAttention) -> Latent:
    terms = list(terms_of(tracer, attention))
    if len(attention.feature) == 1:
        found = _split_terms(tracer, terms, attention.value, attention.feature[0], None)
        if found is not None:
            return found
    projection = _projection(tracer, attention.value, attention.feature)
    if projection is None:
        raise Decline(_why_not_projected(tracer, attention.value))
    weight, rows, width = projection
    found = _split_terms(tracer, terms, rows, width, weight)
    if found is None:
        raise Decline("its keys are not a plain projection of the latent that its values come from")
    return found


def _why_not_projected(tracer: Tracer, values: Access) -> str:
    name = op_name(values.node)
    if name in CONCATENATIONS or name.endswith("_") or values.node.op == "placeholder":
        return "its cache holds expanded keys and values, not the latent"
    if name == "linear" and tracer.computed_by(values):
        return "its up-projection has a bias"
    if name == "add":
        return "its up-projection is a sum, as with an unmerged LoRA; merge the adapter into the weight"
    if name in VIEWS or name in CONTRACTIONS:
        return f"its values pass through a {name} that rounds them, reorders them or reads memory that changes later"
    return f"its values come from {name or 'a call'}, not from a plain projection of one latent"


def _projection(tracer: Tracer, access: Access, outputs: Iterable[Axis]) -> tuple[Access, Access, Axis] | None:
    """The weight, the input and the input's axis, if `access` is a matrix product."""
    product = as_contraction(tracer, access)
    sides = product and product.ordered_by(set(outputs))
    return (*sides, product.summed[0]) if product and sides and len(product.summed) == 1 else None


def _split_terms(
    tracer: Tracer, terms: list[Term], rows: Access, width: Axis, value_weight: Access | None
) -> Latent | None:
    """Finds the one run of the keys that comes from the latent `rows`. What is left is the rope part."""

    def is_latent(access: Access, axis: Axis) -> bool:
        return tracer.prover.equal(axis.size, width.size) and access.substitute({axis: Index.over([width])}) == rows

    for term in terms:
        for start, size in [*tracer.pieces(term.key, term.width), *_within_one_buffer(term, rows, width)]:
            content, key_weight = term.part(tracer, start, size), None
            if value_weight is None:
                if not is_latent(content.key, content.width):
                    continue
            else:
                projection = _projection(tracer, content.key, [content.width])
                if projection is None or not is_latent(*projection[1:]):
                    continue
                key_weight = projection[0].substitute({projection[2]: Index.over([width])})
            rest = [(term, ZERO, start), (term, start + size, term.width.size - start - size)]
            rest += [(other, ZERO, other.width.size) for other in terms if other is not term]
            ropes = [whole.part(tracer, first, count) for whole, first, count in rest if count != 0]
            if len(ropes) > 1:
                raise Decline("its keys have more than one part besides the projected latent")
            return Latent(rows, width, content, next(iter(ropes), None), key_weight, value_weight)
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


def is_compression(attention: SoftmaxAttention, latent: Latent, heads: list[Axis]) -> bool:
    """Tells MLA from ordinary attention, whose keys and values are also linear in something: the hidden state."""
    source = op_name(latent.rows.node)
    if latent.rope is not None or source in CONCATENATIONS or source.endswith("_"):
        return True
    if latent.value_weight is None:
        return bool(heads) and latent.content.query.node is not latent.rows.node
    narrower = (size_of([*heads, *attention.feature]) - latent.width.size).is_positive
    return bool(narrower) and storages(latent.rows.node).isdisjoint(projected_from([latent.content.query.node]))

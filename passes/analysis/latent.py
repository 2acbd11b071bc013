"""Proves that an attention's keys and values are linear in one latent, apart from a part that all heads share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from torch import fx

from ..graph import Decline, is_tensor, number, op_name, shape, storages, value
from .access import ZERO, Access, Axis, Index, size_of
from .contraction import CONTRACTIONS, Contraction, as_contraction, scaled
from .softmax_attention import Site, SoftmaxAttention
from .tracer import CONCATENATIONS, VIEWS, Tracer

# How far back from an attention its projections are sought, in nodes.
_SEARCH_LIMIT = 200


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


def terms_of(attention: SoftmaxAttention) -> Iterator[Term]:
    if not attention.scores.products:
        raise Decline("its scores are not a product of queries and keys, with a scale, a soft cap or a mask")
    for factor, product in attention.scores.products:
        if len(product.summed) != 1:
            raise Decline("a product of queries and keys does not run over exactly one axis")
        # With a single key there is no key axis to tell by. Keys never vary along more axes than queries then.
        sides = product.ordered_by(attention.key) if attention.key else _narrower_first(product)
        if sides is None:
            raise Decline("both sides of a product in its scores depend on the key")
        yield Term(factor, sides[1], sides[0], product.summed[0])


def _narrower_first(product: Contraction) -> tuple[Access, Access]:
    left_is_narrower = len(product.left.axes) < len(product.right.axes)
    return (product.left, product.right) if left_is_narrower else (product.right, product.left)


def find_latent(tracer: Tracer, attention: SoftmaxAttention) -> Latent:
    terms = list(terms_of(attention))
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
    return bool(narrower) and storages(latent.rows.node).isdisjoint(_projected_from([latent.content.query.node]))


def resembles_mla(site: Site) -> bool:
    """Whether a declined attention deserves a warning: its keys and values come from one narrow input of their own."""
    score_side, value_side = site.operands()
    if site.result is not site.softmax:
        score_side = [operand for product in _nearest_products(score_side) for operand in product.all_input_nodes]
    by_operand = [_projected_from([operand]) for operand in score_side]
    for product in _nearest_products(value_side):
        source = next(filter(is_tensor, product.all_input_nodes))
        widening = shape(source) and (shape(product)[-1] - 2 * shape(source)[-1]).is_positive
        fed = [not storages(source).isdisjoint(sources) for sources in by_operand]
        if any(fed) and not all(fed) and (widening or any(map(_joins_a_shared_part, score_side))):
            return True
    return False


def _behind(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    """The floating-point nodes that lead to `nodes`, back to the nearest matrix products."""
    pending, seen = list(nodes), set(nodes)
    while pending and len(seen) < _SEARCH_LIMIT:
        node = pending.pop(0)
        yield node
        if not _is_product(node):
            sources = [
                n for n in node.all_input_nodes if n not in seen and (not is_tensor(n) or value(n).is_floating_point())
            ]
            seen.update(sources)
            pending += sources


def _is_product(node: fx.Node) -> bool:
    return op_name(node) in CONTRACTIONS - {"sum"} | {"addmm", "baddbmm"}


def _nearest_products(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return list(filter(_is_product, _behind(nodes)))


def _projected_from(nodes: Iterable[fx.Node]) -> set[object]:
    return {memory for product in _nearest_products(nodes) for n in product.all_input_nodes for memory in storages(n)}


def _joins_a_shared_part(keys: fx.Node) -> bool:
    def is_broadcast(node: fx.Node) -> bool:
        return any(
            step == 0 and size != 1 for size, step in zip(shape(node), map(number, value(node).stride()), strict=True)
        )

    joins = (node for node in _behind([keys]) if op_name(node) in CONCATENATIONS)
    return any(is_broadcast(part) for node in joins for part in node.all_input_nodes)

"""Where an operand roughly comes from. These are hints for choosing what to try and what to report, never proofs."""

from collections.abc import Iterable, Iterator

from torch import fx

from ..graph import is_tensor, number, op_name, shape, storages, value
from .contraction import CONTRACTIONS
from .softmax_attention import Site
from .views import CONCATENATIONS

# How far back from an attention its projections are sought, in nodes.
_SEARCH_LIMIT = 200


def resembles_mla(site: Site) -> bool:
    """Whether a declined attention deserves a warning: its keys and values come from one narrow input of their own."""
    score_side, value_side = site.operands()
    if site.result is not site.softmax:
        score_side = [operand for product in nearest_products(score_side) for operand in product.all_input_nodes]
    by_operand = [projected_from([operand]) for operand in score_side]
    for product in nearest_products(value_side):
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
    if op_name(node) == "sum":
        return op_name(node.all_input_nodes[0]) == "mul"
    return op_name(node) in CONTRACTIONS | {"addmm", "baddbmm"}


def nearest_products(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return list(filter(_is_product, _behind(nodes)))


def projected_from(nodes: Iterable[fx.Node]) -> set[object]:
    return {memory for product in nearest_products(nodes) for n in product.all_input_nodes for memory in storages(n)}


def _joins_a_shared_part(keys: fx.Node) -> bool:
    def is_broadcast(node: fx.Node) -> bool:
        return any(
            step == 0 and size != 1 for size, step in zip(shape(node), map(number, value(node).stride()), strict=True)
        )

    joins = (node for node in _behind([keys]) if op_name(node) in CONCATENATIONS)
    return any(is_broadcast(part) for node in joins for part in node.all_input_nodes)

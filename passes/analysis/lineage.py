"""Where an operand roughly comes from. These are hints for choosing what to try and what to report, never proofs."""

from collections.abc import Iterable, Iterator

from torch import fx

from ...ir.sizes import example_size
from ..graph import Writes, arguments, is_tensor, number, op_name, shape, storages, value
from .contraction import CONTRACTIONS
from .softmax_attention import Site
from .views import CONCATENATIONS, VIEWS

# How far back from an attention its projections are sought, in nodes.
_SEARCH_LIMIT = 200


def resembles_mla(site: Site, writes: Writes | None = None) -> bool:
    """Whether a declined attention deserves a warning.

    Its keys hold a part that heads share, or its keys and values come from one narrow input of their own.
    """
    score_side, value_side = site.operands()
    products = [] if site.result is site.softmax else nearest_products(score_side)
    score_side = [operand for product in products for operand in product.all_input_nodes] or score_side
    score_side = list(filter(is_tensor, score_side))
    # Where the values come from, up to and including the inputs of their projection.
    value_sources = _memory(behind(value_side, writes)) | projected_from(value_side, writes=writes)
    for node in behind(score_side, writes):
        own = _parts_beside_a_shared_one(node)
        if not value_sources.isdisjoint(_memory(behind(own)) | projected_from(own)):
            return True
    has_two_parts = len(products) > 1 or any(op_name(origin(node)) in CONCATENATIONS for node in score_side)
    if has_two_parts and not all(map(is_product, set(map(origin, value_side)) & set(map(origin, score_side)))):
        return True
    by_operand = [projected_from([operand], writes=writes) | storages(operand) for operand in score_side]
    for product in nearest_products(value_side, writes):
        for source in filter(is_tensor, product.all_input_nodes):
            fed = [not storages(source).isdisjoint(sources) for sources in by_operand]
            # Ordinary attention may project to keys and values at once, which doubles the width.
            growth = example_size(value(product).numel()) / max(1, example_size(value(source).numel()))
            if any(fed) and not all(fed) and value(source).ndim > 2 and growth > (1 if len(products) > 1 else 2):
                return True
    return False


def origin(node: fx.Node) -> fx.Node:
    while op_name(node) in VIEWS:
        node = node.all_input_nodes[0]
    return node


def behind(nodes: Iterable[fx.Node], writes: Writes | None = None) -> Iterator[fx.Node]:
    """The floating-point nodes that lead to `nodes`, back to the nearest matrix products and through any `writes`."""
    pending = list(nodes)
    seen = set(pending)
    while pending and len(seen) < _SEARCH_LIMIT:
        node = pending.pop(0)
        yield node
        if not is_product(node):
            sources = [*node.all_input_nodes, *(writes.to(node) if writes and node.op == "placeholder" else ())]
            sources = [n for n in sources if n not in seen and (not is_tensor(n) or value(n).is_floating_point())]
            seen.update(sources)
            pending += sources


def is_product(node: fx.Node) -> bool:
    if op_name(node) == "sum":
        return op_name(node.all_input_nodes[0]) == "mul"
    return op_name(node) in CONTRACTIONS


def nearest_products(nodes: Iterable[fx.Node], writes: Writes | None = None) -> list[fx.Node]:
    return list(filter(is_product, behind(nodes, writes)))


def projected_from(nodes: Iterable[fx.Node], steps: int = 1, writes: Writes | None = None) -> set[object]:
    """The memory that the last `steps` matrix products on the way to `nodes` read."""
    inputs = [source for product in nearest_products(nodes, writes) for source in product.all_input_nodes]
    further = projected_from(inputs, steps - 1, writes) if steps > 1 else set()
    return _memory(inputs) | further


def _memory(nodes: Iterable[fx.Node]) -> set[object]:
    return {memory for node in nodes for memory in storages(node)}


def _parts_beside_a_shared_one(node: fx.Node) -> list[fx.Node]:
    """If `node` joins, along its width, a part that is repeated over some dimension to others: those."""

    def is_repeated(part: fx.Node) -> bool:
        steps = zip(shape(part), map(number, value(part).stride()), strict=True)
        return op_name(part) in ("repeat", "repeat_interleave") or any(step == 0 and size != 1 for size, step in steps)

    if op_name(node) not in CONCATENATIONS or value(node).ndim < 3 or (arguments(node)["dim"] + 1) % value(node).ndim:
        return []
    own = [part for part in node.all_input_nodes if not is_repeated(part)]
    return own if own != node.all_input_nodes else []

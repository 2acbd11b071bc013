"""Where an operand roughly comes from. These are hints for choosing what to try and what to report, never proofs."""

from collections.abc import Iterable, Iterator

from torch import fx

from ..graph import Writes, arguments, is_tensor, number, op_name, shape, storages, value
from .contraction import CONTRACTIONS
from .softmax_attention import Site
from .views import CONCATENATIONS

# How far back from an attention its projections are sought, in nodes.
_SEARCH_LIMIT = 200


def resembles_mla(site: Site, writes: Writes) -> bool:
    """Whether a declined attention deserves a warning.

    Its keys hold a part that heads share, or its keys and values are widened from one narrow input of their own.
    """
    score_side, value_side = site.operands()
    if site.result is not site.softmax:
        score_side = [operand for product in nearest_products(score_side) for operand in product.all_input_nodes]
    if any(_joins_a_shared_part(node) for node in _behind(score_side, writes)):
        return True
    by_operand = [projected_from([operand], writes=writes) for operand in score_side]
    for product in nearest_products(value_side, writes):
        source = next(filter(is_tensor, product.all_input_nodes))
        widening = shape(source) and shape(product) and (shape(product)[-1] - 2 * shape(source)[-1]).is_positive
        fed = [not storages(source).isdisjoint(sources) for sources in by_operand]
        if any(fed) and not all(fed) and widening:
            return True
    return False


def _behind(nodes: Iterable[fx.Node], writes: Writes | None = None) -> Iterator[fx.Node]:
    """The floating-point nodes that lead to `nodes`, back to the nearest matrix products and through any `writes`."""
    pending = list(nodes)
    seen = set(pending)
    while pending and len(seen) < _SEARCH_LIMIT:
        node = pending.pop(0)
        yield node
        if not _is_product(node):
            sources = [*node.all_input_nodes, *(writes.to(node) if writes and node.op == "placeholder" else ())]
            sources = [n for n in sources if n not in seen and (not is_tensor(n) or value(n).is_floating_point())]
            seen.update(sources)
            pending += sources


def _is_product(node: fx.Node) -> bool:
    if op_name(node) == "sum":
        return op_name(node.all_input_nodes[0]) == "mul"
    return op_name(node) in CONTRACTIONS


def nearest_products(nodes: Iterable[fx.Node], writes: Writes | None = None) -> list[fx.Node]:
    return list(filter(_is_product, _behind(nodes, writes)))


def projected_from(nodes: Iterable[fx.Node], steps: int = 1, writes: Writes | None = None) -> set[object]:
    """The memory that the last `steps` matrix products on the way to `nodes` read."""
    inputs = [source for product in nearest_products(nodes, writes) for source in product.all_input_nodes]
    further = projected_from(inputs, steps - 1, writes) if steps > 1 else set()
    return {memory for source in inputs for memory in storages(source)} | further


def _joins_a_shared_part(node: fx.Node) -> bool:
    """Whether `node` joins, along its width, a part that is repeated over some dimension to one that is not."""

    def is_repeated(part: fx.Node) -> bool:
        steps = zip(shape(part), map(number, value(part).stride()), strict=True)
        return op_name(part) in ("repeat", "repeat_interleave") or any(step == 0 and size != 1 for size, step in steps)

    if op_name(node) not in CONCATENATIONS or value(node).ndim < 3 or (arguments(node)["dim"] + 1) % value(node).ndim:
        return False
    return len(set(map(is_repeated, node.all_input_nodes))) == 2

"""Where to look for routed experts: the sums that lie just beyond a product with one of a stack of matrices."""

from collections.abc import Iterator

from torch import fx

from ...ir.checks import FLOATS
from ..analysis.contraction import CONTRACTIONS
from ..analysis.lineage import origin
from ..analysis.softmax_attention import SDPA
from ..analysis.views import GATHERS, SCATTERS
from ..graph import descendants, is_size, is_tensor, op_name, value
from .layers import is_grouped_product


def combinations(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each sum that may add up a token's experts, with the product that it follows. The last comes first."""
    products = {node for node in graph.nodes if is_grouped_product(node)}
    found: dict[fx.Node, fx.Node] = {}
    for lookup in filter(_looks_up_matrices, graph.nodes):
        found |= {node: node for node in _next_sums(lookup) if op_name(node) in CONTRACTIONS}
    for product in sorted(products | found.keys()):
        found |= dict.fromkeys(_next_sums(product), product)
    return dict(sorted(found.items(), reverse=True))


def _looks_up_matrices(node: fx.Node) -> bool:
    if op_name(node) not in GATHERS or value(node).dtype not in FLOATS:
        return False
    stack = node.all_input_nodes[0]
    return value(stack).ndim >= 3 or (is_tensor(origin(stack)) and value(origin(stack)).ndim >= 3)


def _next_sums(start: fx.Node) -> Iterator[fx.Node]:
    def leads_on(node: fx.Node) -> bool:
        # Beyond a sum of two tensors lies the rest of the model.
        joins = op_name(node) in ("add", "add_") and len(node.all_input_nodes) > 1
        return not (joins or is_size(node) or is_grouped_product(node) or op_name(node) in CONTRACTIONS | {SDPA})

    reached = descendants(start, leads_on)
    return (node for node in reached if op_name(node) in CONTRACTIONS | SCATTERS and value(node).dtype in FLOATS)

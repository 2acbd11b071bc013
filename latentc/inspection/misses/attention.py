"""Latent attention that the matchers have left in a graph."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from ...ir import op_class
from ...ir.source import module_of, place_of, source_of
from ...passes import Declined
from ...passes.analysis.lineage import _parts_beside_a_shared_one as parts_beside_a_shared_one
from ...passes.analysis.lineage import origin, resembles_mla
from ...passes.analysis.softmax_attention import Site, find_sites
from ...passes.analysis.views import CONCATENATIONS, VIEWS
from ...passes.graph import descendants, is_tensor, number, op_name, shape, value, written_by
from .breaks import CompiledCall, GraphBreak
from .flow import ahead, before, float_arguments, is_heavy, is_matrix_product, is_opaque, kernel_name, leaves_graph
from .modules import up_projection_of

_PARTED = "lies between its up-projection and its softmax"
_MAXIMA = ("amax", "max", "maximum", "logsumexp", "logaddexp")


@dataclass(frozen=True)
class _KernelSite(Site):
    def operands(self) -> tuple[list[fx.Node], list[fx.Node]]:
        query, key, values = float_arguments(self.result, 3)[:3]
        return [query, key], [values]


@dataclass(frozen=True)
class _BlockSite(Site):
    """Its `softmax` is the `exp` of one block's scores less a maximum, which other blocks lead to as well."""

    def operands(self) -> tuple[list[fx.Node], list[fx.Node]]:
        return origin(self.softmax.all_input_nodes[0]).all_input_nodes[:1], super().operands()[1]


def missed_attention(graph: fx.Graph, call: CompiledCall) -> Iterator[Declined]:
    keys = [node for node in graph.nodes if parts_beside_a_shared_one(node)]
    fed_by_keys = {node for key in keys for node in ahead(key)}
    in_latent_module = call.any_break is not None and any(map(up_projection_of, call.running_modules))

    def is_latent(site: Site) -> bool:
        products = [site.result] if site.result is site.softmax else before(site.softmax.all_input_nodes)
        return in_latent_module or any(is_heavy(product) for product in fed_by_keys.intersection(products))

    for site, reason in _unsupported_sites(graph):
        if is_latent(site) or resembles_mla(site):
            yield Declined.at(site.result, "attention", reason)
    if call.break_before is not None:
        for site in find_sites(graph):
            if is_heavy(site.result) and any(map(_is_input_with_heads, site.operands()[1])) and is_latent(site):
                yield _cut(call.break_before, site.result, _PARTED)
    if call.break_after is not None:
        for key in filter(_leaves_before_its_attention, keys):
            yield _cut(call.break_after, next(filter(source_of, before([key])), key), _PARTED)
        for scores in filter(_is_sum_of_two_scores, graph.nodes):
            if leaves_graph(reached := ahead(scores)) and not any(map(is_heavy, reached)):
                yield _cut(call.break_after, scores, "lies between its scores and its values")


def _cut(cause: GraphBreak, node: fx.Node, effect: str) -> Declined:
    return cause.cut("attention", effect, place_of(node), module_of(node))


def _unsupported_sites(graph: fx.Graph) -> Iterator[tuple[Site, str]]:
    """Attention of any kind in a form that no matcher looks at, and what to say about it."""
    for node in graph.nodes:
        if is_opaque(node) and _takes_queries_keys_and_values(node):
            reason = f"it runs in {kernel_name(node)}, which the passes cannot see into"
            yield _KernelSite(node, node), f"{reason}; use scaled_dot_product_attention or a plain softmax"
        elif op_name(node) in ("exp", "exp_", "exp2") and _is_shifted_by_a_maximum(node):
            weights = descendants(node, lambda user: op_name(user) in VIEWS | {"mul", "div", "masked_fill"})
            for product in filter(is_matrix_product, weights):
                reason = "its softmax is computed in parts, as block by block, or has a guard that changes its result"
                yield _BlockSite(product, node), f"{reason}; use one softmax over all keys"


def _takes_queries_keys_and_values(kernel: fx.Node) -> bool:
    shapes = [shape(argument) for argument in float_arguments(kernel, 3)]
    return len(shapes) >= 3 and shapes[0][-1] == shapes[1][-1] and shapes[1][:-1] == shapes[2][:-1]


def _is_shifted_by_a_maximum(power: fx.Node) -> bool:
    difference = origin(power.all_input_nodes[0])
    shifts = difference.all_input_nodes[1:] if op_name(difference) in ("sub", "sub_") else []
    return any(op_name(node) in _MAXIMA for node in before(shifts))


def _is_input_with_heads(values: fx.Node) -> bool:
    """Whether the values are expanded already when the graph starts."""
    source = origin(values)
    is_cache = any(source in map(origin, written_by(user)) for user in descendants(source, _is_view))
    return source.op == "placeholder" and not is_cache and value(values).ndim >= 4 and not _is_shared(values)


def _is_view(node: fx.Node) -> bool:
    return op_name(node) in VIEWS


def _is_shared(operand: fx.Node) -> bool:
    """Whether one of its inner axes is there only to be broadcast."""
    inner = zip(shape(operand)[1:-1], map(number, value(operand).stride()[1:-1]), strict=True)
    return any(size == 1 or step == 0 for size, step in inner)


def _leaves_before_its_attention(key: fx.Node) -> bool:
    """Whether these keys, or their scores, are results of the graph, beside values of the same heads."""
    reached = ahead(key)
    if any(map(written_by, reached)) or any(
        op_name(node) in CONCATENATIONS and shape(node) != shape(key) for node in reached
    ):
        # They are cached as they are, and a sparse attention may yet read them.
        return False
    own = {origin(part) for part in parts_beside_a_shared_one(key)}
    if any(op_class(node) for part in _shared_parts(key) for node in ahead(origin(part))):
        return False
    heavy = list(filter(is_heavy, reached))
    scores = [node for product in heavy if _multiplies_activations(product) for node in ahead(product)]
    if any(map(is_heavy, scores)) or not leaves_graph(scores if heavy else reached):
        return False
    results = filter(is_tensor, key.graph.output_node().all_input_nodes)
    beside = [node for node in results if node not in (key, *reached) and shape(node)[:-1] == shape(key)[:-1]]
    return any(origin(node) in own or (value(key).ndim >= 4 and is_heavy(origin(node))) for node in beside)


def _shared_parts(key: fx.Node) -> set[fx.Node]:
    return set(key.all_input_nodes) - set(parts_beside_a_shared_one(key))


def _multiplies_activations(node: fx.Node) -> bool:
    return is_matrix_product(node) and len(float_arguments(node, 3)) == 2


def _is_sum_of_two_scores(node: fx.Node) -> bool:
    """Whether this adds two products over different widths, one of them with keys that all heads share."""
    if op_name(node) not in ("add", "add_") or len(terms := float_arguments(node)) != 2:
        return False
    products = [_unscaled(term) for term in terms]
    if not all(map(_multiplies_activations, products)):
        return False
    operands = [float_arguments(product) for product in products]
    shared = any(value(left).ndim != value(right).ndim or _is_shared(right) for left, right in operands)
    return shared and shape(operands[0][0])[-1] != shape(operands[1][0])[-1]


def _unscaled(node: fx.Node) -> fx.Node:
    node = origin(node)
    return (
        _unscaled(node.all_input_nodes[0])
        if op_name(node) in ("mul", "div") and len(float_arguments(node)) == 1
        else node
    )

"""Shortens chains of reshapes. The matchers leave many, which hide a mask's axes and take Inductor time to trace."""

from torch import fx

from ..analysis.views import RESHAPES
from ..graph import aten, is_tensor, number, op_name, shape, storages, value
from ..manager import Context


def join_reshapes(graph: fx.Graph, context: Context) -> int:
    matches = 0
    for node in list(graph.find_nodes(op="call_function", target=aten.reshape.default)):
        source = node
        while _views_its_input(source):
            source = source.all_input_nodes[0]
        if source is node:
            continue
        matches += 1
        if _layout(source) == _layout(node) and graph.output_node() not in node.users:
            node.replace_all_uses_with(source)
        else:
            node.update_arg(0, source)
    return matches


def _layout(node: fx.Node) -> tuple[object, ...]:
    return shape(node), tuple(map(number, value(node).stride()))


def _views_its_input(node: fx.Node) -> bool:
    if op_name(node) not in RESHAPES or not is_tensor(node) or not is_tensor(node.args[0]):
        return False
    source = node.all_input_nodes[0]
    return storages(source) == storages(node) and value(source).dtype == value(node).dtype

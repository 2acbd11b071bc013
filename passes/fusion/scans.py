"""Moves a running extreme to the last axis, where the axes after its own have size 1.

torch's kernel for any other axis walks it with one thread: 1.3 ms for a prompt of 16,384 tokens.
"""

from torch import fx

from ..builder import Builder
from ..graph import arguments, op_name, shape
from ..manager import Context


def straighten_scans(graph: fx.Graph, context: Context) -> int:
    matches = 0
    for node in [node for node in graph.nodes if op_name(node) in ("cummax", "cummin")]:
        source = node.all_input_nodes[0]
        sizes, build = shape(source), Builder(node)
        axis = arguments(node)["dim"] % max(1, len(sizes))
        is_taken_apart = all(op_name(user) == "getitem" for user in node.users)
        if is_taken_apart and set(sizes[axis + 1 :]) == {1} and sizes[axis] != 1 and not node.kwargs.get("out"):
            results = getattr(build, op_name(node))(build.reshaped(source, sizes[: axis + 1]), axis)
            for user in list(node.users):
                build.replace(user, build.reshaped(build.item(results, user.args[1]), sizes))
            matches += 1
    return matches

"""Has Inductor store, once, what several ops take. It would compute such a tensor anew for each, in every layer."""

from collections import defaultdict

from torch import fx

from ...ir import Op, op_class
from ...ir.index_checks import CheckIndices
from ...ir.torch_internals import keep_in_memory
from ...ir.verifier import nodes_of
from ..builder import Builder
from ..graph import Decline, Writes, is_pure, is_tensor, maker, op_name, shape, value
from ..manager import Context


def store_operands(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    takers: dict[fx.Node, set[fx.Node]] = defaultdict(set)
    for op in nodes_of(graph, Op):
        # A check is gone where launches count.
        for operand in () if op_class(op) is CheckIndices else filter(is_tensor, op.all_input_nodes):
            takers[maker(operand)].add(op)
    for node, ops in takers.items():
        if len(ops) > 1 and is_tensor(node) and op_name(node) and is_pure(node) and not writes.to(node):
            build = Builder(node.next, node)
            with context.fusing("operand of several ops", node):
                if (kept := stored(build, node)) is node:
                    raise Decline("its strides are symbolic, or it is not contiguous, so each op gets its own")
                build.replace(node, kept)
                matches += 1
                node.next.update_arg(0, node)  # the first new node, which must go on reading the original
    return matches


def stored(build: Builder, node: fx.Node) -> fx.Node:
    """The same values, which Inductor keeps in memory, so that views of them cost no launch."""
    if not all(isinstance(step, int) for step in value(node).stride()) or not value(node).is_contiguous():
        return node
    if set(shape(node)) <= {1}:
        # Inductor would inline a single value all the same.
        twice = stored(build, build.repeat(build.reshape(node, [1]), [2]))
        return build.reshape(build.slice(twice, 0, 0, 1), list(shape(node)))
    return build.call(keep_in_memory(), node, list(value(node).stride()))

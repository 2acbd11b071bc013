"""Advances the length counters of all layers in one launch, where each would have had its own."""

from collections import defaultdict

import torch
from torch import fx

from ...ir.checks import INTEGERS
from ...ir.counters import AdvanceCounters
from ..builder import Builder
from ..graph import Decline, Writes, aliases, arguments, is_tensor, op_name, value
from ..manager import Context


def batch_counters(graph: fx.Graph, context: Context) -> int:
    inputs = [node for node in graph.find_nodes(op="placeholder") if is_tensor(node)]
    writes, matches = Writes(graph), 0
    alike: dict[tuple[int, torch.dtype, torch.device], list[fx.Node]] = defaultdict(list)
    for counter in inputs:
        fake = value(counter)
        if fake.ndim == 0 and fake.dtype in INTEGERS:
            last = max((user for view in aliases(counter) for user in view.users), default=None)
            if last is not None and op_name(last) == "add_":
                with context.fusing("counter", last):
                    if not _only_advances(last, counter) or writes.has_hidden_aliases(counter):
                        raise Decline("its new value is read, its step is not a constant, or it shares its memory")
                    alike[arguments(last)["other"], fake.dtype, fake.device].append(last)
    for (step, _, _), additions in alike.items():
        if len(additions) > 1:
            Builder(graph.output_node(), additions[0]).op(
                AdvanceCounters, counters=[node.args[0] for node in additions], step=step
            )
            matches += 1
            for node in additions:
                graph.erase_node(node)
    return matches


def _only_advances(node: fx.Node, counter: fx.Node) -> bool:
    given = arguments(node)
    return not node.users and given["self"] is counter and type(given["other"]) is int and given["alpha"] == 1

"""Computes the slots of all layers in one op, although each layer keeps a length counter of its own."""

from collections import defaultdict

from torch import fx

from ..ir import CacheSlots
from ..ir.op import named_arguments
from ..ir.verifier import nodes_of
from .builder import Builder
from .graph import Writes, aten, is_returned
from .manager import Context


def batch_slots(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    alike: dict[object, list[fx.Node]] = defaultdict(list)
    for node in nodes_of(graph, CacheSlots):
        given = named_arguments(node)
        counters = given.pop("offsets")
        if len(counters) == 1 and counters[0].op == "placeholder" and not writes.to(given["positions"]):
            unchanged = not any(writer < node for writer in writes.to(counters[0]))
            is_private = not writes.to(node) and not is_returned(node)
            if (
                unchanged
                and is_private
                and all(user.target is aten.select.int and user.args[1:] == (0, 0) for user in node.users)
            ):
                alike[tuple(given.items())].append(node)
    for layers in alike.values():
        counters = [named_arguments(node)["offsets"][0] for node in layers]
        if len(layers) == 1:
            continue
        build = Builder(layers[0])
        slots = build.op(CacheSlots, **named_arguments(layers[0]) | {"offsets": counters})
        matches += 1
        for layer, node in enumerate(layers):
            for user in list(node.users):
                user.replace_all_uses_with(build.select(slots, 0, layer))
    return matches

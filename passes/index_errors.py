"""Keeps the error that eager gives for an index out of range, when the op that would give it is removed.

This holds wherever values are checked: on the CPU, and under `check`. Elsewhere it would cost a wait for the device.
"""

from collections.abc import Iterator
from typing import Any

import sympy
from torch import fx

from ..ir.checks import INTEGERS
from ..ir.index_checks import CheckIndices
from ..ir.op import named_arguments
from .analysis.index_ranges import lies_within
from .analysis.tracer import Tracer
from .analysis.views import GATHERS
from .builder import Builder
from .effects import dead_code
from .graph import Writes, arguments, is_tensor, op_name, shape, value

LOOKUPS = GATHERS | {"take"}
_WRAPPING = ("index", "index_put", "index_fill", "take", "take_along_dim")


def keep_index_errors(graph: fx.Graph, kinds: frozenset[str] = LOOKUPS) -> None:
    """Puts a check before each dead op of these `kinds`. A pass that replaces a scatter checks its indices itself."""
    dying = [node for node in dead_code(graph) if op_name(node) in kinds and 0 not in shape(node)]
    if not dying:
        return
    writes = Writes(graph)
    for node in dying:
        for indices, size in _indexed(node):
            tracer = Tracer(node, writes)
            if not lies_within(tracer, tracer.whole(indices)[0], size):
                wrap = op_name(node) in _WRAPPING
                Builder(node).op(CheckIndices, indices=indices, size=size, wrap=wrap, what=f"`{op_name(node)}`")


def settle_checks(graph: fx.Graph, checked: bool) -> None:
    """Turns every check on or, without `checked`, removes those that would not run, so that they hinder no pass."""
    for node in graph.find_nodes(op="call_function", target=CheckIndices.overload):
        given = named_arguments(node)
        if checked:
            node.args, node.kwargs = (), given | {"checked": True}
        elif not given.get("checked") and value(given["indices"]).device.type != "cpu":
            graph.erase_node(node)


def _indexed(node: fx.Node) -> Iterator[tuple[fx.Node, sympy.Expr]]:
    """Each tensor of integers that the op indexes with, and the size that they must stay below."""
    given = arguments(node)
    sizes = shape(given["weight" if op_name(node) == "embedding" else "self"]) or (sympy.Integer(1),)
    indices: Any = given["index" if "index" in given else "indices"]
    if op_name(node) in ("index", "index_put"):
        dim = 0
        for tensor in indices:
            is_mask = tensor is not None and value(tensor).dtype not in INTEGERS
            if tensor is not None and not is_mask:
                yield tensor, sizes[dim]
            dim += value(tensor).ndim if is_mask else 1
    elif is_tensor(indices) and value(indices).dtype in INTEGERS:
        along = 0 if op_name(node) == "embedding" else given.get("dim")
        yield indices, sympy.Mul(*sizes) if along is None else sizes[along]

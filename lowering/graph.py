"""Fixes, in each IR node's arguments, the choices that change what runs."""

import dataclasses
from typing import Any

from torch import fx

from ..ir import MlaAttention, Op, bind
from ..ir.op import named_arguments
from ..ir.source import module_of, place_of
from ..ir.verifier import nodes_of
from . import cost
from .dispatch import LOWERINGS, kernels_for


def lower_graph(
    graph: fx.Graph, kernels: str, checked: bool = False, compare: bool = False, batch_invariant: bool = False
) -> list[fx.Node]:
    """Returns the nodes whose ops have kernels."""
    lowered = []
    for node in nodes_of(graph, Op):
        op = bind(node)
        if type(op) not in LOWERINGS:
            continue
        # A direct call that names its kernels keeps them.
        op = dataclasses.replace(op, kernels=kernels) if op.kernels == "auto" else op
        choices: dict[str, Any] = {"kernels": kernels_for(op)} | ({"checked": True} if checked else {})
        if batch_invariant and "batch_invariant" in op.parameters:
            choices["batch_invariant"] = True
        if isinstance(op, MlaAttention):
            choices["form"] = cost.choose_form(dataclasses.replace(op, **choices))
        if compare and choices["kernels"] != "reference":
            choices["compare_as"] = f"{module_of(node)} at {place_of(node)}".lstrip()
        node.args, node.kwargs = (), named_arguments(node) | choices
        lowered.append(node)
    return lowered

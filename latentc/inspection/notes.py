"""Advice about a graph that the passes cannot improve as it is."""

import re

from torch import fx

from ..ir import torch_internals as internals
from ..ir.source import TORCH_FOLDER, place_of
from ..passes import Declined
from ..passes.graph import descendants
from .misses.breaks import place_of_code
from .report import Report

# Fewer graphs that differ in one number may be a prompt and its steps.
_GRAPHS_ALIKE = 3


def notes_on(graph: fx.Graph) -> list[str]:
    """`graph` is Dynamo's."""
    return [
        f"the experts at {place_of(node)} run in a Python loop, which breaks the graph; "
        'load the model with experts_implementation="grouped_mm" to get one moe op a layer'
        for node in graph.nodes
        if _called(node) == "one_hot" and _lists_experts_for_a_loop(node)
    ]


def note_recompiling(report: Report) -> None:
    """Where every step of an attention needs a graph of its own. The last graph that Dynamo allows warns of it."""
    frames = internals.running_frames()
    if not frames or not any("attention" in op for op in report.ops):
        return
    code = frames[0][0]
    # Dynamo puts the earlier graph's number before the guard, and a source line after it.
    guards = [reason.partition(": ")[2].splitlines()[0].partition("  #")[0] for reason in internals.failed_guards(code)]
    kinds = {re.sub(r"(?<![\w\[])\d+", "", guard) for guard in guards}
    if len(set(guards)) < _GRAPHS_ALIKE or len(kinds) > 1:
        return
    reason = (
        f"Dynamo has compiled it {len(guards) + 1} times, each time for one changed number ({guards[0].strip()}), and "
        "runs it eagerly once it reaches its limit; if that number is a cache's length, allocate the cache once and "
        "write it in place, at positions that are passed in as a tensor"
    )
    report.notes.append(f"{place_of_code(code)}: {reason}")
    # The pieces of a call that graph breaks have cut are compiled for each layer, and have a warning of their own.
    is_whole = all(caller.co_filename.startswith(TORCH_FOLDER) for caller, _ in frames[1:])
    if internals.graphs_left_for(code) <= 1 and is_whole and not internals.is_resumed(code):
        report.declined.append(Declined("later steps", reason, place_of_code(code)))


def _called(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op.startswith("call") else ""


def _lists_experts_for_a_loop(one_hot: fx.Node) -> bool:
    """Whether the graph ends with a mask `[experts, ...]` of each token's choices, and with which experts have any."""
    masks = [user for user in one_hot.users if _called(user) == "permute" and any(u.op == "output" for u in user.users)]
    return any(_called(node) in ("greater", "gt", "any") for mask in masks for node in descendants(mask, bool))

"""Scores that are masked by assignment, or through a slice, get one `masked_fill` or `add` of the whole tensor."""

import contextlib
from typing import Any

import torch
from torch import fx

from ..ir.checks import INTEGERS
from ..ir.sizes import expression
from .analysis.access import Access, Index, size_of
from .analysis.materialise import Materialiser
from .analysis.tracer import Tracer
from .analysis.views import SLICES
from .graph import Decline, Writes, arguments, is_tensor, is_unseen_after, op_name, shape, storages, value
from .manager import Context

_THROUGH_A_SLICE = ("fill_", "copy_", "masked_fill_", "add_", "sub_")
_ASSIGNMENTS = ("index_put", "index_fill", "scatter")


def assemble_masks(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in list(reversed(graph.nodes)):
        name = op_name(node)
        if name not in _THROUGH_A_SLICE and name.removesuffix("_") not in _ASSIGNMENTS:
            continue
        if name == "copy_" and _are_the_same(*node.args[:2]) and _is_sliced(node.all_input_nodes[0]):
            # This is how `scores[..., start:] += mask` ends.
            _erase(node, node.args[1])
        elif value(node).is_floating_point():
            with contextlib.suppress(Decline):
                matches += (_slice_write if name in _THROUGH_A_SLICE else _assignment)(node, writes)
    return matches


def _is_sliced(node: fx.Node) -> bool:
    return op_name(node) in SLICES or op_name(node) == "alias"


def _are_the_same(target: Any, source: Any) -> bool:
    def described(node: fx.Node) -> tuple[Any, ...]:
        fake = value(node)
        return storages(node), fake.dtype, *map(expression, (fake.storage_offset(), *fake.shape, *fake.stride()))

    return is_tensor(source) and described(target) == described(source)


def _erase(write: fx.Node, result: Any) -> None:
    """Removes `write`, and the slices that served it alone."""
    target = write.all_input_nodes[0]
    write.replace_all_uses_with(result)
    write.graph.erase_node(write)
    while _is_sliced(target) and not target.users:
        target, spent = target.all_input_nodes[0], target
        write.graph.erase_node(spent)


def _constant(tracer: Tracer, argument: Any) -> float | None:
    return tracer.constant(tracer.whole(argument)[0] if is_tensor(argument) else argument)


def _fill_of(tracer: Tracer, argument: Any, dtype: torch.dtype) -> float | None:
    """The number that is assigned, if it is negative, as a mask's is, and `masked_fill` takes it."""
    fill = _constant(tracer, argument)
    return fill if fill is not None and (fill == -torch.inf or torch.finfo(dtype).min <= fill < 0) else None


def _assignment(node: fx.Node, writes: Writes) -> bool:
    """As in `scores[hidden] = -inf`. The same assignment to a tensor of flags says where."""
    tracer, given, name = Tracer(node, writes), arguments(node), op_name(node).removesuffix("_")
    scores, in_place = given["self"], name != op_name(node)
    fill = _fill_of(tracer, list(given.values())[2 if name == "index_put" else 3], value(node).dtype)
    if fill is None or given.get("accumulate") or "reduce" in given or not shape(node):
        return False
    listed = list(filter(is_tensor, given["indices"] if name == "index_put" else [given["index"]]))
    by_number = all(value(tensor).dtype in INTEGERS for tensor in listed)
    # Indices into a constant make a selection, which is read as it stands.
    if (by_number and _constant(tracer, scores) is not None) or (in_place and not is_unseen_after(node)):
        return False
    build, sizes, device = Materialiser(tracer), list(shape(node)), value(node).device
    if name == "index_put" and not by_number:
        if len(listed) > 1 or value(listed[0]).device != device:
            return False
        after = len(sizes) - given["indices"].index(listed[0]) - value(listed[0]).ndim
        flags = build.reshaped(build.cast(listed[0], torch.bool), [*shape(listed[0]), *[1] * after])
    elif name == "index_put":
        padded = [*given["indices"], *[None] * len(sizes)]
        sizes = [1 if tensor is None else size for tensor, size in zip(padded, sizes, strict=False)]
        flag = build.ones([], dtype=torch.bool, device=device)
        flags = build.index_put(build.zeros(sizes, dtype=torch.bool, device=device), given["indices"], flag)
    else:
        dim = given["dim"] % len(sizes)
        sizes = sizes if name == "scatter" else [size if d == dim else 1 for d, size in enumerate(sizes)]
        flags = getattr(build, name)(build.zeros(sizes, dtype=torch.bool, device=device), dim, listed[0], True)
    build.replace(node, build.masked_fill(scores, flags, fill))
    node.graph.erase_node(node)
    return True


def _slice_write(write: fx.Node, writes: Writes) -> bool:
    """As in `scores[..., length:] = -inf`. What the slice is given is padded to the size of the whole."""
    name, target = op_name(write), write.all_input_nodes[0]
    scores = target
    while _is_sliced(scores):
        scores = scores.all_input_nodes[0]
    if scores is target or write.users or write.kwargs or 0 in shape(target) or not is_unseen_after(write, scores):
        return False
    build = Materialiser(Tracer(write, writes))
    tracer = build.tracer
    operand: Any = write.args[1]
    part, _ = tracer.whole(target)
    located = next((step for step in tracer.trail(part) if step.node is scores), None)
    if located is None or any(len(i.axes) > 1 or i.terms != Index.over(list(i.axes)).terms for i in located.index):
        return False
    fill = None if name in ("add_", "sub_") else _fill_of(tracer, write.args[-1], value(write).dtype)
    if name in ("fill_", "copy_"):
        operand = build.ones([], dtype=torch.bool, device=value(write).device)
    if not is_tensor(operand) or value(operand).device != value(write).device:
        return False
    if fill is None and name not in ("add_", "sub_"):
        return False

    whole = _padded(build, tracer.operand(part.index, operand), located)
    if fill is None:
        result = getattr(build, name.removesuffix("_"))(scores, whole)
    else:
        result = build.masked_fill(scores, whole, fill)
    build.replace_onwards(scores, result)
    _erase(write, target)
    return True


def _padded(build: Materialiser, operand: Access, located: Access) -> fx.Node:
    """`operand` where `located` lies in its tensor, and 0 in the rest."""
    groups = [list(index.axes) for index in located.index]
    node = build.tensor(operand, *groups, broadcast=True)
    sizes, margins = list(shape(node)), list[Any]()
    for dim, (index, size) in enumerate(zip(located.index, shape(located.node), strict=True)):
        length = size_of(groups[dim])
        sizes[dim] = sizes[dim] if build.tracer.prover.equal(length, size) else length
        margins = [index.offset, size - index.offset - length, *margins]
    return build.constant_pad_nd(build.expand(node, sizes), margins)

"""For each op that only moves elements about: where in its input an element of its result comes from."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from ..graph import arguments, is_tensor, number, op_name, shape, value
from .access import ZERO, Access, Index
from .indexing import IndexSolver

RESHAPES = frozenset({
    "view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze",
    "atleast_1d", "atleast_2d", "atleast_3d", "ravel",
})  # fmt: skip
COPIES = frozenset(
    {"alias", "detach", "contiguous", "clone", "dropout", "to", "_to_copy", "type_as", "lift_fresh_copy"}
)
CASTS = frozenset({"to", "_to_copy", "type_as"})
BROADCASTS = frozenset({"expand", "expand_as", "broadcast_to", "repeat", "tile"})
TRANSPOSES = frozenset({"transpose", "swapaxes", "swapdims", "permute", "t", "numpy_T", "mT", "movedim", "moveaxis"})
SPLITS = frozenset({"split", "split_with_sizes", "chunk", "tensor_split", "unbind"})
SLICES = frozenset({"slice", "narrow", "select"})
CONCATENATIONS = frozenset({"cat", "concat", "concatenate"})
GATHERS = frozenset({"index", "index_select", "embedding", "gather", "take_along_dim"})
SCATTERS = frozenset({
    "scatter", "scatter_add", "scatter_reduce", "index_put", "index_copy", "index_add", "index_fill", "index_reduce",
})  # fmt: skip
PADS = frozenset({"pad", "constant_pad_nd"})
VIEWS = RESHAPES | COPIES | BROADCASTS | TRANSPOSES | SPLITS | SLICES | {"getitem"}

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def step_back(solver: IndexSolver, access: Access) -> Access | None:
    """The same elements in an input of their op, if they all lie in one and their index there is linear."""
    node, name = access.node, op_name(access.node)
    if name in CONCATENATIONS:
        return _through_cat(solver, access)
    if name == "getitem":
        return _through_split(access) if op_name(node.all_input_nodes[0]) in SPLITS else None
    rule = _RULES.get(name)
    source: Any = node.args[0] if rule else None
    if rule is None or not is_tensor(source) or not is_tensor(node) or value(source).device != value(node).device:
        return None
    return rule(solver, access, source) if name in COPIES or value(source).dtype == access.dtype else None


def inputs_of_cat(node: fx.Node) -> Iterator[tuple[fx.Node, sympy.Expr]]:
    """Each input that adds something, and where it starts."""
    given, start = arguments(node), ZERO
    for tensor in given["tensors"]:
        # A one-dimensional empty tensor joins anything.
        if value(tensor).ndim == value(node).ndim and shape(tensor)[given["dim"]] != 0:
            yield tensor, start
            start += shape(tensor)[given["dim"]]


def advanced_indices(node: fx.Node) -> tuple[dict[int, fx.Node], int]:
    """The index tensors of `index` or `index_put_` by dimension, and where their dimensions lie among the rows'."""
    indexed = {dim: tensor for dim, tensor in enumerate(arguments(node)["indices"]) if tensor is not None}
    # Indexed dimensions that are adjacent stay in place; others move to the front.
    return indexed, min(indexed) if max(indexed) - min(indexed) + 1 == len(indexed) else 0


def _through_cat(solver: IndexSolver, access: Access) -> Access | None:
    dim = arguments(access.node)["dim"]
    for tensor, start in inputs_of_cat(access.node):
        index = access.index[dim].plus(-start)
        if solver.lies_in(index, shape(tensor)[dim]):
            return Access(tensor, access.index).at(dim, index)
    return None


def _through_split(access: Access) -> Access:
    split: Any = access.node.args[0]
    position: Any = access.node.args[1]
    source, index = split.args[0], access.index
    dim = arguments(split)["dim"] % value(source).ndim
    position %= len(value(split))
    if op_name(split) == "unbind":
        return Access(source, (*index[:dim], Index(offset=sympy.Integer(position)), *index[dim:]))
    first = sum((number(piece.shape[dim]) for piece in value(split)[:position]), ZERO)
    return Access(source, index).at(dim, index[dim].plus(first))


def _through_copy(solver: IndexSolver, access: Access, source: fx.Node) -> Access | None:
    before, after = value(source).dtype, access.dtype
    if before in _FLOATS and after in _FLOATS:
        keeps_values = after in (solver.rounding, torch.promote_types(before, after))
    else:
        keeps_values = before == after or (before, after) == (torch.int32, torch.int64)
    return Access(source, access.index) if keeps_values else None


def _through_broadcast(solver: IndexSolver, access: Access, source: fx.Node) -> Access | None:
    found = solver.operand(access.index, source)
    for dim, size in enumerate(shape(source), -len(shape(source))):
        if size != 1 and not solver.prover.equal(size, shape(access.node)[dim]):
            # The dimension is tiled.
            if size == 0 or (parts := solver.divide(found.index[dim], size)) is None:
                return None
            found = found.at(dim, parts[1])
    return found


def _through_interleaving(solver: IndexSolver, access: Access, source: fx.Node) -> Access | None:
    given = arguments(access.node)
    if given.get("dim") is None and value(source).ndim == 1:
        given["dim"] = 0
    if given.get("dim") is None or is_tensor(given["repeats"]):
        return None
    if shape(source)[given["dim"]] == 1:
        return solver.operand(access.index, source)
    parts = solver.divide(access.index[given["dim"]], number(given["repeats"]))
    return parts and Access(source, access.index).at(given["dim"], parts[0])


def _through_transpose(solver: IndexSolver, access: Access, source: fx.Node) -> Access:
    node, rank = access.node, len(access.index)
    # Running the op on a tensor whose sizes number its dimensions covers every such op and overload.
    numbered = torch.empty(tuple(range(rank)), device="meta")
    call: Callable[..., Any] = node.target  # type: ignore[assignment]
    order = list(map(operator.index, call(numbered, *node.args[1:], **node.kwargs).shape))
    return Access(source, tuple(access.index[order.index(dim)] for dim in range(rank)))


def _through_slice(solver: IndexSolver, access: Access, source: fx.Node) -> Access | None:
    given, index, prover = arguments(access.node), access.index, solver.prover
    dim = given["dim"] % value(source).ndim
    start = given["index" if "index" in given else "start"]
    if is_tensor(start):
        return None
    first, size = number(start or 0), shape(source)[dim]
    if not prover.at_most(0, first):
        if not (prover.at_most(first, -1) and prover.at_most(0, size + first)):
            return None
        first += size
    if "index" in given:
        return Access(source, (*index[:dim], Index(offset=first), *index[dim:]))
    return Access(source, index).at(dim, index[dim].times(number(given.get("step", 1))).plus(first))


def _through_pad(solver: IndexSolver, access: Access, source: fx.Node) -> Access | None:
    inside = Access(source, access.index)
    for back, before in enumerate(arguments(access.node)["pad"][::2], 1):
        inside = inside.at(-back, access.index[-back].plus(-number(before)))
        if not solver.lies_in(inside.index[-back], shape(source)[-back]):
            return None
    return inside


def _through_reshape(solver: IndexSolver, access: Access, source: fx.Node) -> Access | None:
    """Dimensions are paired off in runs of equal size, from the inside. Each run's position is split anew."""
    prover = solver.prover
    results = [(size, index) for size, index in zip(shape(access.node), access.index, strict=True) if size != 1]
    sources = [(size, dim) for dim, size in enumerate(shape(source)) if size != 1]
    if any(size == 0 for size, _ in results):
        return None
    located = [Index()] * value(source).ndim
    while results and sources:
        (result_size, flat), run = results.pop(), [sources.pop()]
        source_size = run[0][0]
        while not prover.equal(result_size, source_size):
            if results and (not sources or prover.example(result_size) < prover.example(source_size)):
                size, index = results.pop()
                flat, result_size = flat + index.times(result_size), result_size * size
            elif sources:
                run.append(sources.pop())
                source_size *= run[-1][0]
            else:
                return None
        for size, dim in run[:-1]:
            parts = solver.divide(flat, size)
            if parts is None:
                return None
            flat, located[dim] = parts
        located[run[-1][1]] = flat
    return None if results or sources else Access(source, tuple(located))


_RULES: dict[str, Callable[[IndexSolver, Access, fx.Node], Access | None]] = {
    **dict.fromkeys(COPIES, _through_copy),
    **dict.fromkeys(RESHAPES, _through_reshape),
    **dict.fromkeys(BROADCASTS, _through_broadcast),
    **dict.fromkeys(TRANSPOSES, _through_transpose),
    **dict.fromkeys(SLICES, _through_slice),
    **dict.fromkeys(PADS, _through_pad),
    "repeat_interleave": _through_interleaving,
}

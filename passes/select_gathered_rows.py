"""Attention over rows that each query gathers from its own sequence becomes `sparse_attention`, which needs no copy."""

import functools
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import MlaAttention, SparseAttention, op_class
from ..ir.op import named_arguments
from ..ir.verifier import nodes_of
from .analysis.access import Access, Axis, Index, size_of
from .analysis.gathers import parse_gather
from .analysis.lineage import origin
from .analysis.materialise import Materialiser
from .analysis.tracer import Tracer
from .analysis.views import GATHERS
from .graph import Writes, maker, op_name, shape, value
from .manager import Context

_CACHES, _QUERIES = ("latent_cache", "rope_cache"), ("q", "q_rope")
_KEPT = ("scale", "softcap", "sinks", "key_weight", "value_weight")


class _Picked(NamedTuple):
    """`rows` runs along `stored`, of which `picks` names some."""

    rows: Access
    stored: tuple[Axis, ...]
    picks: Access
    wrap: bool


def select_gathered_rows(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in nodes_of(graph, MlaAttention):
        given = {name: argument for name, argument in named_arguments(node).items() if argument is not None}
        mask = given.get("mask")
        hides_places = mask is None or (value(mask).dtype == torch.bool and shape(mask)[2] == 1)
        # The matcher has made each query a sequence, since the rows vary along it.
        if shape(given["q"])[1] == 1 and hides_places and given.keys() <= {*_CACHES, *_QUERIES, *_KEPT, "mask"}:
            build = Materialiser(Tracer(node, writes))
            with context.fusing("gathered rows", node):
                matches += build.tracer.match(functools.partial(_select, build, given))
    return matches


def _select(build: Materialiser, given: dict[str, Any]) -> bool:
    tracer, (count, places, _) = build.tracer, shape(given["latent_cache"])
    rows, place = tracer.axes("row", count, refinable=True), tracer.axes("place", places)
    widths = {name: tracer.axes(f"{name} width", shape(given[name])[2]) for name in _CACHES if name in given}
    found = {
        name: picked
        for name, width in widths.items()
        if (picked := _picked(tracer, Access(given[name], tuple(map(Index.over, (rows, place, width)))), place))
    }
    if len(found) < len(widths) or ("mask" in given and shape(given["mask"])[3] != places):
        return False
    latents, stored, picks, wrap = found["latent_cache"]
    # `fold_gathers` gives MLA's own cache a block table. This pass takes temporaries, and rows without a rope.
    if "rope_cache" in given and maker(latents.node).op != "call_function":
        return False
    if any((size_of(each.stored), each.picks, each.wrap) != (size_of(stored), picks, wrap) for each in found.values()):
        return False
    sequences = [axis for axis in rows if any(axis in each.rows.axes for each in found.values())]
    queries = [axis for axis in rows if axis not in sequences]
    # One query that takes all of its rows only reorders them, and dense attention can skip those that it hides.
    is_selection = queries or tracer.prover.example(places) < tracer.prover.example(size_of(stored))
    if not is_selection or not picks.axes <= {*rows, *place}:
        return False

    indices = build.tensor(picks, sequences, queries, place)
    if wrap:
        indices = build.wrapped(indices, size_of(stored))
    if "mask" in given:
        visible = tracer.operand((Index.over(rows), Index(), Index(), Index.over(place)), given["mask"])
        indices = build.where(build.tensor(visible, sequences, queries, place, broadcast=True), indices, -1)
    operands = {name: given.get(name) for name in (*_KEPT, *_CACHES, *_QUERIES)}
    for name, each in found.items():
        operands[name] = build.tensor(each.rows, sequences, each.stored, widths[name])
    for name in given.keys() & _QUERIES:
        operands[name] = _regrouped(build, given[name], [rows, ()], [sequences, queries])
    # A row that is gathered twice counts twice, as it does in this form when the op does not search for repeats.
    results = build.op(SparseAttention, indices=indices, distinct=True, form="absorbed", **operands)
    for user in list(build.anchor.users):
        result = build.item(results, user.args[1])  # type: ignore[arg-type]
        build.replace(user, _regrouped(build, result, [sequences, queries], [rows, ()]))
    return True


def _picked(tracer: Tracer, access: Access, place: tuple[Axis, ...]) -> _Picked | None:
    gather = parse_gather(tracer, tracer.look(access))
    if gather is None or gather.pool.varies_along(place):
        return None
    rows, picking = gather.pool, []
    for dim, address in gather.addresses.items():
        assert isinstance(address, Access)
        counted = None if address.varies_along(place) else tracer.as_range(address)
        if counted is not None and tracer.lies_in(counted, shape(rows.node)[dim]):
            rows = rows.at(dim, counted)
        else:
            picking.append((dim, address))
    source = origin(rows.node)
    # A pool that all sequences share, and rows that come from one, are read through a block table.
    if len(picking) != 1 or picking[0][0] == 0 or op_name(source) in GATHERS or op_class(source):
        return None
    ((dim, picks),) = picking
    stored = tracer.axes("stored", shape(rows.node)[dim])
    return _Picked(rows.at(dim, Index.over(stored)), stored, picks, gather.wrap) if stored else None


def _regrouped(build: Materialiser, tensor: fx.Node, groups: list[Any], wanted: list[Any]) -> fx.Node:
    """With the first two dimensions changed from `groups` to `wanted`."""
    rest = [build.tracer.axes(f"rest {dim}", size) for dim, size in enumerate(shape(tensor)[2:])]
    return build.rearranged(tensor, [*groups, *rest], [*wanted, *rest])

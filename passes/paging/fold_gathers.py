"""Hands an op the pool and a block table in place of a cache that was gathered from them.

A gather of whole pages keeps its page size. One of single slots has pages of one row, and so has a gather whose rows
are then picked again, as when each sequence is shifted. Either is exact whatever the mask hides.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from ...ir import IndexerTopk, bind, formats, op_class
from ...ir.encoding import DecodePages
from ...ir.op import named_arguments
from ...ir.reader import Reader
from ...ir.unused_rows import ZeroUnused
from ...ir.verifier import nodes_of
from ..analysis.access import Access, Axis, Index, size_of
from ..analysis.gathers import Gather, parse_gather, row_numbers
from ..analysis.materialise import Materialiser
from ..analysis.tracer import Tracer
from ..graph import Decline, Writes, aten, maker, shape, storages, value
from ..manager import Context
from .separate_addresses import indexers_own

_CACHES = ("latent_cache", "key_cache", "rope_cache", "value_cache", "scale_cache")


@dataclass
class _Field:
    gather: Gather
    key: tuple[Axis, ...]
    row: list[tuple[Axis, ...]]
    cache_format: str
    picked: Gather | None = None  # how the op's keys are picked from those that `gather` gives


def fold_gathers(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in nodes_of(graph, Reader):
        op = bind(node)
        if op.block_table is None and op.cache_format == formats.PLAIN and 0 not in _cache_shape(node):
            with context.attempt("cache gather", node):
                matches += _fold(node, writes)
    return matches


def _caches(node: fx.Node) -> dict[str, fx.Node]:
    given = named_arguments(node)
    return {name: given[name] for name in _CACHES if given.get(name) is not None}


def _cache_shape(node: fx.Node) -> tuple[sympy.Expr, ...]:
    return shape(next(iter(_caches(node).values())))


def _fold(node: fx.Node, writes: Writes) -> bool:
    first = next(iter(_caches(node).values()))
    tracer = Tracer(node, writes, rounding=value(first).dtype)
    keys = _gathered_length(tracer, first)
    tracer = Tracer(node, writes, rounding=value(first).dtype)
    changes = tracer.match(lambda: _paged_arguments(tracer, node, keys, writes))
    if changes:
        node.args, node.kwargs = (), named_arguments(node) | changes
    return bool(changes)


def _look(tracer: Tracer, access: Access) -> Access:
    """Also looks through the clearing of rows that the op never loads."""
    access = tracer.look(access)
    if op_class(access.node) is ZeroUnused and tracer.is_stable(access.node):
        return tracer.look(Access(named_arguments(access.node)["rows"], access.index))
    return access


def _gathered_length(tracer: Tracer, cache: fx.Node) -> sympy.Expr:
    """The number of keys before any slice that cuts the last page short."""

    def attempt() -> sympy.Expr:
        access, dims = tracer.whole(cache, refinable=True)
        source = _look(tracer, access)
        if len(dims[1]) == 1 and Index.over(dims[1]) in source.index and parse_gather(tracer, source) is None:
            return shape(source.node)[source.index.index(Index.over(dims[1]))]
        return shape(cache)[1]

    return tracer.match(attempt)


def _paged_arguments(tracer: Tracer, node: fx.Node, keys: sympy.Expr, writes: Writes) -> dict[str, Any]:
    caches, (sequences, wanted_keys, *_) = _caches(node), _cache_shape(node)
    batch, key = tracer.axes("sequence", sequences, refinable=True), tracer.axes("key", keys, refinable=True)
    fields: dict[str, _Field] = {}
    for name, cache in caches.items():
        row = [tracer.axes(f"{name}.{dim}", size) for dim, size in enumerate(shape(cache)[2:])]
        access = Access(cache, tuple(map(Index.over, (batch, key, *row))))
        stored_as = next((field.cache_format for field in fields.values()), None)
        field = _find_picked_field(tracer, access, key, row, stored_as)
        field = field or _find_field(tracer, access, key, row, stored_as)
        # Rows that are picked from a temporary are no paged cache.
        if not fields and (field is None or maker(field.gather.pool.node).op == "call_function"):
            return {}
        if field is None:
            raise Decline(f"its {name} is not gathered and stored as its latent is")
        stored = field.gather.pool.dtype
        if field.cache_format == formats.PLAIN and torch.promote_types(stored, access.dtype) != access.dtype:
            raise Decline("its rows are rounded after they are gathered")
        fields[name] = dataclasses.replace(field, gather=field.gather.across(batch))

    main = next(iter(fields.values()))
    addressed = {axis for address in main.gather.addresses.values() for axis in address.axes}
    split = max((place + 1 for place, axis in enumerate(main.key) if axis in addressed), default=0)
    pages, within = main.key[:split], main.key[split:]
    if not addressed <= {*batch, *pages}:
        raise Decline("its index differs within a row")
    if any(_addressing(field) != _addressing(main) for field in fields.values()):
        raise Decline("its parts are gathered with different indices")
    if any(field.gather.pool.varies_along(pages) for field in fields.values()):
        raise Decline("its keys do not take their rows from one pool")

    placing, reading = Materialiser(Tracer(node, writes, in_place=True)), Materialiser(Tracer(node, writes))
    changes: dict[str, Any] = {name: _pool(placing, field, within) for name, field in fields.items()}
    table = row_numbers(reading, main.gather, (batch, pages))
    if main.picked is not None:
        offsets = reading.arange(size_of(within), device=value(table).device)
        slots = reading.flatten(reading.add(reading.mul(reading.unsqueeze(table, 2), size_of(within)), offsets), 1)
        table = reading.gather(slots, 1, reading.cast(row_numbers(reading, main.picked, (batch, key)), torch.int64))
    changes["block_table"] = indexers_own(reading, table) if op_class(node) is IndexerTopk else table
    changes["cache_format"] = main.cache_format
    if keys != wanted_keys:
        end = named_arguments(node).get("key_end")
        end = end or reading.full([1, 1], wanted_keys, dtype=torch.int32, device=value(table).device)
        changes["key_end"] = reading.clamp_max(end, wanted_keys)
    try:
        dataclasses.replace(bind(node), **fx.map_arg(changes, value)).validate()
    except ValueError as error:
        raise Decline(f"its pool is not laid out as the op needs ({error})") from None
    return changes


def _find_picked_field(
    tracer: Tracer, access: Access, key: tuple[Axis, ...], row: list[tuple[Axis, ...]], stored_as: str | None
) -> _Field | None:
    """For keys that each sequence picks from its own gathered ones."""
    picked = parse_gather(tracer, _look(tracer, access))
    if picked is None or len(picked.addresses) > 1 or picked.pool.varies_along(key):
        return None
    (dim,) = picked.addresses
    gathered = tracer.axes("gathered key", shape(picked.pool.node)[dim], refinable=True)
    field = _find_field(tracer, picked.pool.at(dim, Index.over(gathered)), gathered, row, stored_as)
    if field is None or formats.FORMATS[field.cache_format].scales_after_page:
        return None
    return dataclasses.replace(field, picked=picked)


def _find_field(
    tracer: Tracer, access: Access, key: tuple[Axis, ...], row: list[tuple[Axis, ...]], stored_as: str | None
) -> _Field | None:
    """`stored_as` is the format of the op's first cache, or None if this is that one."""
    access, cache_format = _look(tracer, access), stored_as or formats.PLAIN
    if stored_as is None and op_class(access.node) is DecodePages and tracer.is_stable(access.node):
        given = named_arguments(access.node)
        cache_format = given["cache_format"]
        # A page whose scales follow it can only be read as a whole.
        whole_pages = (Index.over(key[n:]) for n in range(len(key) + 1) if size_of(key[n:]) == shape(access.node)[1])
        in_bytes = _as_bytes(tracer, access, given["pages"], row)
        if in_bytes is None or (formats.FORMATS[cache_format].scales_after_page and access.index[1] not in whole_pages):
            return None
        access, row = tracer.look(in_bytes[0]), in_bytes[1]
    gather = parse_gather(tracer, access)
    if gather is not None and stored_as not in (None, formats.PLAIN):
        # The op takes the rope part as bytes.
        view = gather.pool.node
        if view.target is not aten.view.dtype or gather.pool.dtype != torch.bfloat16:
            return None
        if (in_bytes := _as_bytes(tracer, gather.pool, view.all_input_nodes[0], row)) is None:
            return None
        gather.pool, row = in_bytes
    return None if gather is None else _Field(gather, key, row, cache_format)


def _as_bytes(
    tracer: Tracer, access: Access, source: fx.Node, row: list[tuple[Axis, ...]]
) -> tuple[Access, list[tuple[Axis, ...]]] | None:
    """Where `access` takes whole rows, the same rows of `source`, which holds their bytes."""
    if len(row) != 1 or access.index[-1] != Index.over(row[0]) or size_of(row[0]) != shape(access.node)[-1]:
        return None
    width = tracer.axes(f"{source.name}.bytes", shape(source)[-1])
    return Access(source, access.index).at(-1, Index.over(width)), [width]


def _addressing(field: _Field) -> list[Any]:
    gathers = (gather for gather in (field.gather, field.picked) if gather is not None)
    return [(g.wrap, [(shape(g.pool.node)[dim], address) for dim, address in g.addresses.items()]) for g in gathers]


def _pool(build: Materialiser, field: _Field, within: tuple[Axis, ...]) -> fx.Node:
    pool = field.gather.pool
    pages: list[Axis] = []
    for dim in field.gather.addresses:
        span = build.tracer.axes(f"pool.{dim}", shape(pool.node)[dim])
        pool, pages = pool.at(dim, Index.over(span)), [*pages, *span]
    slots = (pages, within) if field.picked is None else ([*pages, *within], ())
    view = build.tensor(pool, *slots, *field.row)
    if storages(view) != storages(pool.node):
        raise Decline("its pool cannot be viewed as pages of rows")
    return view

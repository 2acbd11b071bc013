"""Replaces the writes to a pool that an op now reads by `kv_update`, with any skipped rows and quantisation.

Plain PyTorch skips a row without synchronising by storing what is already there:
`pool[where] = torch.where(live, rows, pool[where])`. Other writes are left to `split_cache_writes`.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...ir import KvUpdate, formats, op_class
from ...ir.checks import FLOATS
from ...ir.encoding import EncodeRows
from ...ir.op import named_arguments
from ...ir.reader import Reader
from ...ir.verifier import nodes_of
from ..analysis.access import Access, Axis, Index, size_of
from ..analysis.cache_writes import parse_write
from ..analysis.gathers import Gather, parse_gather, row_numbers
from ..analysis.materialise import Materialiser
from ..analysis.tracer import Tracer
from ..graph import Decline, Writes, aliases, is_pure, is_size, maker, number, op_name, shape, storages, value
from ..manager import Context
from ..split_cache_writes import CACHE_ARGUMENTS, split_cache_writes


@dataclass
class _Scatter:
    """`target[addresses] = rows` where `live`. The addresses are the target's first one or two dimensions."""

    node: fx.Node
    target: fx.Node
    read_back: fx.Node
    slots: Gather
    live: Access
    rows: Access
    tokens: list[Axis]
    row: list[tuple[Axis, ...]]

    @property
    def addressing(self) -> tuple[Any, ...]:
        return self.slots.addresses, self.live, shape(self.target)[: len(self.slots.addresses)]

    @property
    def encoding(self) -> tuple[fx.Node, int] | None:
        """The `encode_rows` that its rows come from, and which of the results they are."""
        source: Any = self.rows.node.args if op_name(self.rows.node) == "getitem" else None
        return source if source and op_class(source[0]) is EncodeRows else None


def split_pool_writes(graph: fx.Graph, context: Context) -> int:
    readers = [given for given in map(named_arguments, nodes_of(graph, Reader)) if given.get("block_table") is not None]
    if not readers:
        return 0
    writes = Writes(graph)
    pools = [given[name] for given in readers for name in CACHE_ARGUMENTS if given.get(name) is not None]
    candidates = sorted({node for pool in pools for node in writes.declared_to(pool) if op_name(node) == "index_put_"})
    scatters = [scatter for node in candidates if (scatter := _parse(node, writes)) is not None]
    replaced = []
    for _, alike in itertools.groupby(scatters, lambda scatter: scatter.addressing):
        for together in _updates(list(alike), writes):
            with context.attempt("cache write", together[0].node):
                _add_update(together, writes)
                replaced += together
    for scatter in replaced:
        scatter.node.replace_all_uses_with(scatter.node.args[0])  # type: ignore[arg-type]
        graph.erase_node(scatter.node)

    again = Context()
    matches = split_cache_writes(graph, again)
    reported = {(declined.what, declined.source) for declined in context.declined}
    context.declined += [declined for declined in again.declined if (declined.what, declined.source) not in reported]
    return len(replaced) + matches


def _parse(node: fx.Node, writes: Writes) -> _Scatter | None:
    tracer = Tracer(node, writes)
    try:
        write = parse_write(tracer, node)
    except Decline:
        return None
    chosen, count = tracer.look(write.rows), len(write.addresses)
    if tracer.computed_by(chosen) != "where" or list(write.addresses) not in ([0], [0, 1]):
        return None
    operands = [tracer.argument(chosen, argument) for argument in chosen.node.args]
    if len(operands) != 3 or not all(isinstance(operand, Access) for operand in operands):
        return None
    live, rows, old = map(tracer.look, operands)
    gather, target = parse_gather(tracer, old), write.target
    addresses = {dim: tracer.look(address) for dim, address in write.addresses.items() if isinstance(address, Access)}
    row = [tuple(index.axes) for index in target.index[count:]]
    if (
        gather is None
        or gather.addresses != addresses
        or _layout(value(gather.pool.node)) != _layout(value(target.node))
        or storages(gather.pool.node) != storages(target.node)
        or gather.pool.index[count:] != target.index[count:]
        # `where` copies the rows before any is stored, which a kernel would not.
        or writes.may_overlap(rows.node, target.node)
        or len(row) not in (1, 2)
        or live.varies_along(axis for group in row for axis in group)
        or not all(value(access.node).device == value(target.node).device for access in (live, rows))
    ):
        return None
    tokens = sorted({axis for address in write.addresses.values() for axis in address.axes}, key=lambda a: a.label)
    return _Scatter(node, target.node, old.node, gather, live, rows, tokens, row)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    steps = [(number(size), number(step)) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.dtype, number(tensor.storage_offset()), [(size, size != 1 and step) for size, step in steps]


def _updates(scatters: list[_Scatter], writes: Writes) -> list[list[_Scatter]]:
    """Writes with the same slots, in the sets that become one op: one encoding's fields, or a latent and its rope."""
    sets: list[list[_Scatter]] = []
    for scatter in scatters:
        last = sets[-1] if sets else []
        if last and scatter.encoding is not None:
            joins = last[0].encoding is not None and last[0].encoding[0] is scatter.encoding[0]
        else:
            joins = len(last) == 1 and last[0].encoding is None and _are_apart(last[0].target, scatter.target, writes)
            joins = joins and _can_wait([*last, scatter], writes)
        if joins:
            last.append(scatter)
        else:
            sets.append([scatter])
    return sets


def _are_apart(first: fx.Node, second: fx.Node, writes: Writes) -> bool:
    """Whether two caches have the same slots, and are separate buffers or separate columns of one."""
    if shape(first)[:-1] != shape(second)[:-1]:
        return False
    if storages(first) != storages(second):
        return not writes.may_overlap(first, second)
    steps, other_steps = ([number(step) for step in value(cache).stride()] for cache in (first, second))
    gap = number(value(second).storage_offset()) - number(value(first).storage_offset())
    margins = [gap - shape(first)[-1], *(step - gap - shape(second)[-1] for step in steps[:-1])]
    rows_nest = all((step / steps[-2]).is_integer for step in steps[:-1] if steps[-2])
    alike = value(first).dtype == value(second).dtype and steps == other_steps and steps[-1] == 1
    return alike and rows_nest and all(margin.is_nonnegative for margin in margins)


def _can_wait(scatters: list[_Scatter], writes: Writes) -> bool:
    """Whether all may be done at the last: nothing between them writes, or reads what they write."""

    def is_written(node: fx.Node) -> bool:
        return any(writes.may_overlap(node, scatter.target) for scatter in scatters)

    own = {node for scatter in scatters for node in (scatter.node, scatter.read_back)}
    if any(len(scatter.read_back.users) > 1 or is_written(scatter.rows.node) for scatter in scatters):
        return False
    node = scatters[0].node
    while (node := node.next) is not scatters[-1].node:
        is_view = is_size(node) or maker(node) is not node
        if node not in own and (not is_pure(node) or (not is_view and any(map(is_written, node.all_input_nodes)))):
            return False
    return True


def _add_update(scatters: list[_Scatter], writes: Writes) -> None:
    first = scatters[0]
    build = Materialiser(Tracer(scatters[-1].node, writes))
    groups = first.tokens[:-1], first.tokens[-1:]
    if first.encoding is not None:
        cache_format, caches, rows = _decoded(build, scatters, first.encoding[0], writes)
    elif all(value(scatter.target).dtype in FLOATS and scatter.rows.dtype in FLOATS for scatter in scatters):
        cache_format, caches = formats.PLAIN, [scatter.target for scatter in scatters]
        rows = [(scatter.rows, scatter.row) for scatter in scatters]
    else:
        raise Decline("it does not write rows of floats")
    if len(first.slots.addresses) == 1:
        caches = [build.unsqueeze(cache, 1) for cache in caches]
    new = [build.tensor(access, *groups, *row) for access, row in rows]
    build.op(
        KvUpdate,
        latent_cache=caches[0],
        rope_cache=caches[1] if caches[1:] else None,
        latent=new[0],
        rope=new[1] if new[1:] else None,
        slot_mapping=build.where(build.tensor(first.live, *groups), row_numbers(build, first.slots, groups), -1),
        cache_format=cache_format,
        # Eager accepts repeated indices, so they must not become an error.
        allow_repeats=True,
    )


def _decoded(
    build: Materialiser, scatters: list[_Scatter], encode: fx.Node, writes: Writes
) -> tuple[str, list[fx.Node], list[tuple[Access, list[tuple[Axis, ...]]]]]:
    """The format, caches and unquantised rows of writes that store each result of `encode` where the format has it."""
    given, tokens = named_arguments(encode), scatters[0].rows.index[:2]
    sources = [given[name] for name in ("latent", "rope") if given.get(name) is not None]
    whole_rows = all(
        len(scatter.row) == 1
        and scatter.rows.index == (*tokens, Index.over(scatter.row[0]))
        and size_of(scatter.row[0]) == shape(scatter.rows.node)[-1]
        for scatter in scatters
    )
    results = [scatter.encoding and scatter.encoding[1] for scatter in scatters]
    if results != list(range(len(sources) + 1)) or not whole_rows or len(scatters[0].slots.addresses) != 2:
        raise Decline("it does not store all of an 8-bit row's fields by page and offset")
    from_cache = any(writes.may_overlap(source, scatter.target) for source in sources for scatter in scatters)
    if from_cache or not build.tracer.is_stable(encode) or not _can_wait(scatters, writes):
        raise Decline("its rows or its cache are used between the writes of their fields")

    cache_format, width = given["cache_format"], value(sources[0]).shape[-1]
    holders = (view for view in aliases(scatters[0].target) if view < build.anchor and view.op != "output")
    cache = next((view for view in holders if _holds(view, cache_format, width, scatters[:2])), None)
    ropes = [scatter.target for scatter in scatters[2:]]
    if cache is None or (
        ropes and (formats.FORMATS[cache_format].scales_after_page or not _are_apart(cache, ropes[0], writes))
    ):
        raise Decline(f"its fields are not where the {cache_format} format has them")
    widths = [build.tracer.axes(f"{source.name}.width", shape(source)[-1]) for source in sources]
    rows = [(Access(node, (*tokens, Index.over(axes))), [axes]) for node, axes in zip(sources, widths, strict=True)]
    return cache_format, [cache, *ropes], rows


def _holds(cache: fx.Node, cache_format: str, width: int, fields: list[_Scatter]) -> bool:
    fake = value(cache)
    if not isinstance(fake, torch.Tensor):
        return False
    try:
        formats.check_cache("cache", fake, cache_format, (width,))
    except ValueError:
        return False
    with fake.fake_mode:  # type: ignore[attr-defined]
        expected = formats.values_and_scales(fake, cache_format, width)
    return all(
        storages(field.target) == storages(cache) and _layout(value(field.target)) == _layout(view)
        for field, view in zip(fields, expected, strict=True)
    )

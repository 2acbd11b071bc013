"""Replaces each write to a cache that an IR op reads by a `kv_update` with an explicit slot mapping."""

from collections.abc import Iterator

import sympy
from torch import fx

from ..ir import CacheSlots, IndexerTopk, KvUpdate, op_class
from ..ir.checks import FLOATS
from ..ir.formats import FP8
from ..ir.op import named_arguments
from ..ir.reader import Reader
from ..ir.verifier import nodes_of
from .analysis.access import Access, Axis, Index, size_of
from .analysis.cache_writes import RowWrite, parse_write
from .analysis.materialise import Materialiser
from .analysis.tracer import Tracer
from .analysis.views import COPIES
from .graph import Decline, Writes, arguments, is_returned, is_tensor, maker, op_name, shape, storages, value
from .manager import Context

CACHE_ARGUMENTS = ("latent_cache", "rope_cache", "value_cache", "key_cache")


def split_cache_writes(graph: fx.Graph, context: Context) -> int:
    writes = Writes(graph)
    # Slots are read where the model computes its positions, so every write stays in place until all are placed.
    replaced = []
    for node, group in dict(_cache_writes(graph, writes)).items():
        # Rows that the model has rounded to 8 bits itself need only a copy, which Inductor fuses with the rounding.
        is_rounded = is_tensor(node) and value(node).dtype == FP8
        with (context.fusing if is_rounded else context.attempt)("cache write", node):
            _add_update(node, group, writes)
            replaced.append(node)
    for node in replaced:
        node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
        graph.erase_node(node)
    return len(replaced)


def _cache_writes(graph: fx.Graph, writes: Writes) -> Iterator[tuple[fx.Node, str]]:
    for reader in nodes_of(graph, Reader):
        group = "indexer" if op_class(reader) is IndexerTopk else "attention"
        for name, cache in named_arguments(reader).items():
            if name in CACHE_ARGUMENTS and cache is not None:
                own = (node for node in writes.declared_to(cache) if op_class(node) is None)
                yield from ((node, group) for node in own if _is_kept(cache))


def _is_kept(tensor: fx.Node) -> bool:
    """Whether it outlives the call, as a cache does and a temporary does not."""
    return maker(tensor).op != "call_function" or is_returned(tensor)


def _add_update(node: fx.Node, group: str, writes: Writes) -> None:
    placing = Materialiser(Tracer(node, writes, in_place=True))
    reading = Materialiser(Tracer(node, writes))
    write = parse_write(placing.tracer, node)
    addresses = {
        dim: reading.tracer.look(address) if isinstance(address, Access) else address
        for dim, address in write.addresses.items()
    }
    free = [a for dim, index in enumerate(write.target.index) if dim not in addresses for a in _in_order(index)]
    tokens = [a for address in write.addresses.values() for a in _in_order(address) if a not in free]
    tokens = list(dict.fromkeys(tokens))
    # Indexing sequences by `arange` is the same as not indexing them.
    for dim, address in list(addresses.items())[:-1]:
        axis = _enumerated(reading.tracer, address, shape(write.target.node)[dim])
        if axis is not None and not any(isinstance(a, Index) for a in addresses.values()):
            write.target = write.target.at(dim, Index.over(axis))
            free, tokens = [*axis, *free], [token for token in tokens if token not in axis]
            del addresses[dim]
    if not free or write.target.dtype not in FLOATS or write.rows.dtype not in FLOATS:
        raise Decline("it does not write rows of floats of 16 bits or more")
    if any(value(n).device != value(write.target.node).device for n in filter(is_tensor, node.all_input_nodes)):
        raise Decline("its rows or indices are on another device")

    *outer, width = free
    paged = len(addresses) > 1
    sequences, heads = ([], outer) if paged else (outer[:1], outer[1:])
    if len(addresses) > 2 or any(address.axes & {width, *heads} for address in addresses.values()):
        raise Decline("its index differs within a row")
    target, spans = write.target, []
    for dim in addresses:
        spans.append(placing.tracer.axes(f"span.{dim}", shape(target.node)[dim]))
        target = target.at(dim, Index.over(spans[-1]))
    row = [heads, [width]] if heads else [[width]]
    cache = placing.tensor(target, *(spans if paged else [sequences, *spans]), *row)
    if storages(cache) != storages(target.node):
        raise Decline("its target cannot be viewed as pages of rows")

    slots = [
        _slots(reading, write, address, sequences, tokens, size_of(span), group, writes)
        for address, span in zip(addresses.values(), spans, strict=True)
    ]
    reading.op(
        KvUpdate,
        latent_cache=cache,
        rope_cache=None,
        latent=reading.tensor(write.rows, sequences, tokens, *row),
        rope=None,
        slot_mapping=reading.add(reading.mul(slots[0], size_of(spans[1])), slots[1]) if paged else slots[0],
        # Eager accepts repeated indices, so they must not become an error.
        allow_repeats=any(isinstance(address, Access) for address in addresses.values()),
    )


def _in_order(indexed: Access | Index) -> list[Axis]:
    indices = indexed.index if isinstance(indexed, Access) else (indexed,)
    return [axis for index in indices for axis in sorted(index.axes, key=lambda axis: axis.label)]


def _enumerated(tracer: Tracer, address: Access | Index, size: sympy.Expr) -> list[Axis] | None:
    """The axes of an address that is `arange(size)`."""
    counted = tracer.as_range(address) if isinstance(address, Access) else None
    if counted is None or len(counted.axes) > 1 or counted != Index.over(list(counted.axes)):
        return None
    return list(counted.axes) if tracer.prover.equal(size_of(counted.axes), size) else None


def _slots(
    build: Materialiser,
    write: RowWrite,
    address: Access | Index,
    sequences: list[Axis],
    tokens: list[Axis],
    capacity: sympy.Expr,
    group: str,
    writes: Writes,
) -> fx.Node:
    offsets = []
    if isinstance(address, Index):
        positions = build.positions(address, sequences, tokens, device=value(write.target.node).device)
        positions = build.expand(positions, [size_of(sequences), size_of(tokens)])
    else:
        if (counted := _from_counter(address, build.anchor, writes)) is not None:
            # The model advances its counter before it writes, so the slots are taken where it reads the counter.
            build = Materialiser(Tracer(address.node, writes))
            address, offsets = build.tracer.operand(address.index, counted[0]), [counted[1]]
        positions = build.tensor(address, sequences, tokens)
    slots = build.op(CacheSlots, positions=positions, offsets=offsets, capacity=capacity, wrap=write.wrap, group=group)
    return build.select(slots, 0, 0)


def _from_counter(address: Access, write: fx.Node, writes: Writes) -> tuple[fx.Node, fx.Node] | None:
    """For positions that are a tensor plus a scalar tensor, the two."""
    node = address.node
    if op_name(node) != "add" or node.kwargs or len(node.args) != 2 or not all(map(is_tensor, node.args)):
        return None
    counter, base = sorted(arguments(node)[name] for name in ("self", "other"))
    if value(counter).ndim:
        counter, base = base, counter
    if value(counter).ndim or writes.between(node, node, write):
        return None
    if {(value(n).dtype, value(n).device) for n in (base, counter)} != {(value(node).dtype, value(node).device)}:
        return None
    while op_name(counter) in COPIES and storages(counter) == storages(counter.all_input_nodes[0]):
        counter = counter.all_input_nodes[0]
    return base, counter

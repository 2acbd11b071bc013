"""Turns each mask into bounds per query, so that work follows the live keys and the mask is read only at holes.

What the graph shows of a mask becomes bounds directly. The rest, such as a mask that is an input, is reduced on
the device.
"""

import dataclasses
import functools

import torch
from torch import fx

from ..ir import bind
from ..ir.op import named_arguments
from ..ir.reader import Reader, hiding_threshold
from ..ir.sizes import expression
from ..ir.verifier import nodes_of
from .analysis.access import size_of
from .analysis.key_ranges import KeyRanges
from .analysis.materialise import Materialiser
from .analysis.scores import emit_mask, parse_mask
from .analysis.tracer import Tracer
from .builder import Builder
from .graph import Writes, shape, value
from .manager import Context


def mask_bounds(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in nodes_of(graph, Reader):
        given = named_arguments(node)
        if given.get("mask") is None or given.get("holes") is not None:
            continue
        # A width of 1 is broadcast over the cache, and so bounds nothing.
        width = shape(given["mask"])[-1]
        if width != 0 and (width != 1 or expression(bind(node).capacity) == 1):
            with context.attempt("mask", node):
                node.args, node.kwargs = (), given | _bounds(Materialiser(Tracer(node, writes)), node)
                matches += 1
    return matches


def _bounds(build: Materialiser, node: fx.Node) -> dict[str, fx.Node | None]:
    given, tracer = named_arguments(node), build.tracer
    access, (batch, queries, heads, key) = tracer.whole(given["mask"])
    ranges = KeyRanges(build, (batch, queries), key, value(given["mask"]).device)
    parsed = parse_mask(tracer, access)
    rest = dataclasses.replace(parsed, conditions=tuple(each for each in parsed.conditions if not ranges.take(each)))
    mask, holes = emit_mask(build, rest, (batch, queries, heads), key), None
    if mask is not None:
        start, end, holes = _reduce(build, mask)
        ranges.starts.append(start)
        ranges.ends.append(end)
    elif not tracer.prover.equal(size_of(key), expression(bind(node).capacity)):
        ranges.ends.append(build.full([1, 1], size_of(key), dtype=torch.int64, device=value(given["mask"]).device))

    def tightest(name: str, bounds: list[fx.Node], combine: str) -> fx.Node | None:
        bounds = bounds if given.get(name) is None else [given[name], *bounds]
        if not bounds:
            return None
        bound = functools.reduce(getattr(build, combine), bounds)
        return build.cast(build.clamp_max(build.clamp_min(bound, 0), size_of(key)), torch.int32)

    return {
        "key_start": tightest("key_start", ranges.starts, "maximum"),
        "key_end": tightest("key_end", ranges.ends, "minimum"),
        "mask": mask,
        "holes": holes,
    }


def _reduce(build: Builder, mask: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node]:
    """Each row's first and last visible keys, and whether the mask changes anything between them."""
    *_, heads, keys = shape(mask)
    visible = neutral = mask
    if value(mask).dtype != torch.bool:
        visible = build.logical_not(build.le(mask, hiding_threshold(value(mask).dtype)))
        neutral = build.eq(mask, 0)
    key = build.arange(keys, dtype=torch.int32, device=value(mask).device)
    end = build.amax(build.mul(visible, build.add(key, 1)), [2, 3])
    start = build.add(build.amin(build.mul(visible, build.sub(key, keys)), [2, 3]), keys)
    span = build.mul(build.clamp_min(build.sub(end, start), 0), heads)
    return start, end, build.ne(build.sum(neutral, [2, 3]), span)

"""Gives an op the very input that its slots or bounds come from, where the arithmetic between changes nothing for it.

A kernel clamps its bounds and skips a negative slot. Only the checks of values need that done beforehand.
"""

import contextlib

import sympy
import torch
from torch import fx

from ...ir import KvUpdate, bind
from ...ir.checks import INTEGERS
from ...ir.op import named_arguments
from ...ir.reader import Reader
from ...ir.sizes import Prover, expression
from ...ir.verifier import nodes_of
from ..analysis.intervals import SOURCE, interval_of, sole_source
from ..builder import Builder
from ..graph import Decline, Writes, fake_mode_of, maker, shape, value
from ..manager import Context

# On a CPU, values are always checked.
DEVICES = ("cuda",)


def bare_addresses(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    wanted = [(node, "slot_mapping") for node in nodes_of(graph, KvUpdate)]
    wanted += [(node, name) for node in nodes_of(graph, Reader) for name in ("key_start", "key_end")]
    for node, name in () if context.checked else wanted:
        given = named_arguments(node)
        if (
            (addresses := given.get(name)) is None
            or given.get("checked")
            or value(addresses).device.type not in DEVICES
        ):
            continue
        source, passed = sole_source(addresses)
        # Arithmetic on anything but an input takes a launch in any case.
        if source is None or maker(source).op != "placeholder" or maker(addresses) is maker(source):
            continue
        if any(map(writes.to, passed)):
            continue
        limit = None if name == "slot_mapping" else expression(bind(node).capacity)
        with contextlib.suppress(Decline):
            if _acts_alike(addresses, source, limit):
                build = Builder(node)
                # Each gets a node of its own, since no two groups may share their addresses.
                node.args, node.kwargs = (), given | {name: build.alias(build.reshaped(source, shape(addresses)))}
                matches += 1
    return matches


def _acts_alike(addresses: fx.Node, source: fx.Node, limit: sympy.Expr | None) -> bool:
    """Whether they are equal from 0 to the `limit`, and lie on the same side of that range elsewhere."""
    if value(source).dtype not in INTEGERS or value(source).device != value(addresses).device:
        return False
    extremes, prover = torch.iinfo(value(source).dtype), Prover(fake_mode_of(source.graph).shape_env)
    # Clamped, a bound of 0 is as good as a negative one.
    highest_below = -1 if limit is None else 0
    return (
        prover.at_most(interval_of(addresses, source, extremes.min, -1, prover).high, highest_below)
        and interval_of(addresses, source, 0, extremes.max if limit is None else limit, prover).exact == SOURCE
        and (limit is None or prover.at_most(limit, interval_of(addresses, source, limit, extremes.max, prover).low))
    )

"""Numbers that the graph spells out, as the dtypes that they pass through hold them."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from ...ir.checks import INTEGERS
from ..graph import arguments, is_tensor, number, value
from .access import Access, Index

if TYPE_CHECKING:
    from .tracer import Tracer

# How many casts, roots or additions back a constant or a range is sought.
_MOST_STEPS = 32


def held_in(scalar: float | None, dtype: torch.dtype) -> float | None:
    """What a tensor of `dtype` makes of `scalar`. None where that depends on the device, as for a wrapped integer."""
    if scalar is None or dtype.is_complex:
        return None
    if dtype == torch.bool:
        return float(scalar != 0)
    if dtype.is_floating_point:
        return torch.tensor(scalar, dtype=torch.float64, device="cpu").to(dtype).double().item()
    return float(math.trunc(scalar)) if torch.iinfo(dtype).min <= scalar <= torch.iinfo(dtype).max else None


def constant_of(tracer: "Tracer", access: Access | Any, steps: int = _MOST_STEPS) -> float | None:
    if not isinstance(access, Access):
        # Converting a symbolic float makes the graph's guards hold it at this value.
        scalar = value(access) if isinstance(access, fx.Node) else access
        return float(scalar) if isinstance(scalar, (bool, int, float, torch.SymFloat)) else None
    trail = list(tracer.trail(access))
    found = _made_from(tracer, trail[-1], steps) if steps else None
    for step in reversed(trail):
        found = held_in(found, step.dtype)
    return found


def _made_from(tracer: "Tracer", access: Access, steps: int) -> float | None:
    name, node = tracer.computed_by(access).removeprefix("new_").removesuffix("_like"), access.node
    if name in ("zeros", "ones"):
        return float(name == "ones")
    if name in ("full", "scalar_tensor"):
        return constant_of(tracer, arguments(node)["fill_value" if name == "full" else "s"])
    if name in ("to", "_to_copy"):
        return constant_of(tracer, Access(node.all_input_nodes[0], access.index), steps - 1)
    if name in ("sqrt", "rsqrt"):
        square = constant_of(tracer, Access(node.all_input_nodes[0], access.index), steps - 1)
        return square ** (0.5 if name == "sqrt" else -0.5) if square is not None and square > 0 else None
    return tracer.literal(node)


def range_of(tracer: "Tracer", access: Access, steps: int = _MOST_STEPS) -> Index | None:
    access = tracer.look(access)
    name = tracer.computed_by(access) if steps and access.dtype in INTEGERS else ""
    given = arguments(access.node) if name in ("arange", "add") else {}
    counted = None
    if name == "arange" and given.get("step", 1) == 1 and number(given.get("start", 0)).is_integer:
        counted = access.index[0].plus(number(given.get("start", 0)))
    elif name == "add" and given["alpha"] == 1 and not is_tensor(given["other"]) and number(given["other"]).is_integer:
        inner = range_of(tracer, tracer.operand(access.index, given["self"]), steps - 1)
        counted = inner and inner.plus(number(given["other"]))
    return counted if counted and is_far_from_wrapping(tracer, counted, access.dtype) else None


def is_far_from_wrapping(tracer: "Tracer", index: Index, dtype: torch.dtype) -> bool:
    """With room for a sum of a few such values. A symbol is taken to stay near its present value, as sizes do."""
    return all(abs(tracer.prover.example(end)) < torch.iinfo(dtype).max // 16 for end in (index.offset, index.largest))

"""Reading the nodes of an FX graph of pre-dispatch ATen ops."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from ..ir import torch_internals as internals
from ..ir.sizes import expression

aten = torch.ops.aten
ALLOCATIONS = ("empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros")


class Decline(Exception):
    """A rewrite cannot prove its conditions. The message says why, and the graph is left as it was."""


def value(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and isinstance(value(argument), torch.Tensor)


def shape(node: fx.Node) -> tuple[sympy.Expr, ...]:
    return tuple(expression(size) for size in value(node).shape)


def number(argument: Any) -> Any:
    """A scalar argument, which may be a node, as a sympy expression."""
    return expression(value(argument) if isinstance(argument, fx.Node) else argument)


_WEIGHT_ONLY = frozenset({
    "aten._weight_int4pack_mm.default", "aten._weight_int4pack_mm_for_cpu.default", "aten._weight_int8pack_mm.default",
    "bitsandbytes.gemm_4bit.default",
})  # fmt: skip


def op_name(node: fx.Node) -> str:
    """The ATen op without its overload, "getitem", or "" for anything else."""
    if node.target is operator.getitem:
        return "getitem"
    if node.op == "call_function" and getattr(node.target, "namespace", None) == "aten":
        return node.target.overloadpacket.__name__  # type: ignore[union-attr]
    return ""


def schema_of(node: fx.Node) -> Any:
    return internals.schema(node.target) if node.op == "call_function" else None


def arguments(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by name, with defaults."""
    declared = schema_of(node).arguments
    given = dict(zip((argument.name for argument in declared), node.args, strict=False)) | node.kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in declared}


def fake_mode_of(graph: fx.Graph) -> Any:
    return next(internals.maybe_get_fake_mode(value(node)) for node in graph.nodes if is_tensor(node))


def is_weight_only_product(node: fx.Node) -> bool:
    """Whether this kernel multiplies its first argument, as it is, by a packed matrix."""
    return node.op == "call_function" and str(node.target) in _WEIGHT_ONLY


def is_pointwise(node: fx.Node) -> bool:
    untagged = ("where", "masked_fill", "__and__", "__or__", "floor_divide")
    return op_name(node) in untagged or torch.Tag.pointwise in getattr(node.target, "tags", ())


def descendants(start: fx.Node, through: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
    """The users of `start`, and in turn of those that `through` accepts."""
    seen, pending = {start}, [start]
    while pending:
        for user in pending.pop().users:
            if user not in seen:
                seen.add(user)
                yield user
                if through(user):
                    pending.append(user)


def is_size(node: fx.Node) -> bool:
    return isinstance(value(node), torch.SymInt)


def notes_of(graph: fx.Graph) -> dict[str, Any]:
    """A place for what is remembered of a whole graph."""
    return next(iter(graph.nodes)).meta

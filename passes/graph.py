"""Reading FX graphs of pre-dispatch ATen ops that still mutate."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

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


def storages(node: fx.Node) -> set[StorageWeakRef]:
    tensors = (leaf for leaf in internals.tree_leaves(value(node)) if isinstance(leaf, torch.Tensor))
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if tensor.layout == torch.strided}


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether the node picks from a tuple or computes with sizes."""
    return node.target is operator.getitem or isinstance(value(node), (torch.SymInt, torch.SymFloat, torch.SymBool))


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that `node` may write. A call without a schema may write any."""
    if node.op != "call_function" or _is_arithmetic(node):
        return []
    schema = schema_of(node)
    if schema is None:
        return [argument for argument in node.all_input_nodes if is_tensor(argument)]
    if not schema.is_mutable:
        return []
    given = arguments(node)
    written = [given[a.name] for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    return [leaf for leaf in internals.tree_leaves(written) if isinstance(leaf, fx.Node)]


def is_pure(node: fx.Node) -> bool:
    """Whether `node` does nothing but compute its value from its arguments."""
    if node.op != "call_function":
        return False
    if _is_arithmetic(node):
        return op_name(node) not in ("item", "_local_scalar_dense")
    if is_weight_only_product(node):
        return True
    if getattr(node.target, "namespace", None) not in ("aten", "latentc") or written_by(node):
        return False
    if op_name(node) == "dropout":
        return not arguments(node)["train"] or arguments(node)["p"] == 0
    if op_name(node) == "scaled_dot_product_attention":
        return arguments(node)["dropout_p"] == 0
    return bool(schema_of(node).returns) and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]


def is_weight_only_product(node: fx.Node) -> bool:
    """Whether this kernel multiplies its first argument, as it is, by a packed matrix."""
    return node.op == "call_function" and str(node.target) in _WEIGHT_ONLY


def is_pointwise(node: fx.Node) -> bool:
    untagged = ("where", "masked_fill", "__and__", "__or__", "floor_divide")
    return op_name(node) in untagged or torch.Tag.pointwise in getattr(node.target, "tags", ())


def remove_dead_code(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and (node.op == "get_attr" or is_pure(node)):
            graph.erase_node(node)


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


def aliases(node: fx.Node) -> list[fx.Node]:
    """In graph order: the node that made the memory of `node`, and every view of it."""
    memory = storages(node)

    def shares(other: fx.Node) -> bool:
        return not memory.isdisjoint(storages(other))

    while (parent := next(filter(shares, node.all_input_nodes), None)) is not None:
        node = parent
    return sorted([node, *filter(shares, descendants(node, shares))])


def only_feeds(start: fx.Node, sink: fx.Node) -> bool:
    """Whether `start` dies once `sink` is replaced."""
    reached = descendants(start, lambda node: node is not sink and not is_size(node))
    return all(node is sink or is_pure(node) for node in reached)


def is_size(node: fx.Node) -> bool:
    return isinstance(value(node), torch.SymInt)


class Writes:
    """Which nodes write which memory. A snapshot, to be taken again after a pass adds a write."""

    def __init__(self, graph: fx.Graph) -> None:
        self._writers: dict[StorageWeakRef, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            for target in written_by(node):
                for storage in storages(target):
                    self._writers[storage].append(node)

    def to(self, node: fx.Node) -> list[fx.Node]:
        return [writer for storage in storages(node) for writer in self._writers.get(storage, ())]

    def between(self, node: fx.Node, first: fx.Node, last: fx.Node) -> bool:
        """Whether the memory of `node` is written after `first` and before `last`."""
        return any(first < writer < last for writer in self.to(node))

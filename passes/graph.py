"""Reading and editing FX graphs of pre-dispatch ATen ops that still mutate."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from ..ir import Op, sizes
from ..ir import torch_internals as internals
from ..ir.sizes import expression

aten = torch.ops.aten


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
    if getattr(node.target, "namespace", None) not in ("aten", "latentc") or written_by(node):
        return False
    if op_name(node) == "dropout":
        return not arguments(node)["train"] or arguments(node)["p"] == 0
    if op_name(node) == "scaled_dot_product_attention":
        return arguments(node)["dropout_p"] == 0
    return bool(schema_of(node).returns) and torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]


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


_SIZE_OPERATORS: dict[Any, Callable[[Any, Any], Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    internals.FloorDiv: operator.floordiv,
    internals.Mod: operator.mod,
    internals.PythonMod: operator.mod,
    internals.Min: torch.sym_min,
    internals.Max: torch.sym_max,
}


def fake_mode_of(graph: fx.Graph) -> Any:
    return next(value(node).fake_mode for node in graph.nodes if is_tensor(node))


class Builder:
    """Inserts nodes before `anchor`, with their fake values and the anchor's source line.

    `build.mul(a, b)` calls the ATen op of that name. Sympy expressions may stand for sizes.
    """

    def __init__(self, anchor: fx.Node) -> None:
        self.anchor = anchor
        self.graph = anchor.graph
        self._fake_mode = fake_mode_of(self.graph)

    def __getattr__(self, name: str) -> Callable[..., fx.Node]:
        return functools.partial(self.call, getattr(aten, name))

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._argument)
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), value)
        result = self._evaluate(target, fake_args, fake_kwargs)
        with self.graph.inserting_before(self.anchor):
            node = self.graph.call_function(internals.overload_for(target, fake_args, fake_kwargs), args, kwargs)
        node.meta.update(val=result, stack_trace=self.anchor.meta.get("stack_trace"))
        return node

    def op(self, kind: type[Op], **named: Any) -> fx.Node:
        given = {name: named.pop(name) for name in kind.parameters if name in named}
        return self.call(kind.overload, **given, **named)

    def item(self, results: fx.Node, position: int) -> fx.Node:
        return self.call(operator.getitem, results, position)

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if value(node).dtype == dtype else self.call(aten.to.dtype, node, dtype)

    def reshaped(self, node: fx.Node, wanted: Any) -> fx.Node:
        wanted = tuple(map(sympy.sympify, wanted))
        return node if shape(node) == wanted else self.reshape(node, list(wanted))

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Put `new` in the place of `old`, laid out alike, since a later `view` may depend on that."""
        new = self.cast(new, value(old).dtype)
        if not _same_layout(value(new), value(old)):
            order = sorted(range(value(old).ndim), key=lambda dim: -sizes.example_size(value(old).stride(dim)))
            dense = self.contiguous(self.permute(new, order))
            new = self.permute(dense, [order.index(dim) for dim in range(len(order))])
        views = [node for node in aliases(old) if old < node]
        old.replace_all_uses_with(new)
        # The analyses know memory by the fake values, so the views of `old` must now be views of `new`.
        for view in views:
            view.meta["val"] = self._evaluate(view.target, *fx.map_arg((view.args, view.kwargs), value))

    def _evaluate(self, target: Any, args: Any, kwargs: Any) -> Any:
        with self._fake_mode, torch.no_grad(), internals.symbolic_kernels():
            return target(*args, **kwargs)

    def _argument(self, argument: Any) -> Any:
        return self._size(argument) if isinstance(argument, sympy.Basic) else argument

    def _size(self, size: sympy.Expr) -> Any:
        if size.is_Integer:
            return int(size)
        if size in _size_inputs(self.graph):
            return _size_inputs(self.graph)[size]
        if size.func in _SIZE_OPERATORS:
            return functools.reduce(functools.partial(self.call, _SIZE_OPERATORS[size.func]), size.args)
        for node in self.graph.nodes:
            if node is self.anchor:
                break
            if is_tensor(node) and size in shape(node):
                return self.call(aten.sym_size.int, node, shape(node).index(size))
        raise Decline(f"the size {size} is not available in the graph")


def _size_inputs(graph: fx.Graph) -> dict[sympy.Expr, fx.Node]:
    notes = next(iter(graph.nodes)).meta
    if "size_inputs" not in notes:
        notes["size_inputs"] = {number(node): node for node in graph.find_nodes(op="placeholder") if is_size(node)}
    return notes["size_inputs"]


def _same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(expression(size) == 1 or expression(x) == expression(y) for size, x, y in strides)

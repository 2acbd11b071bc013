"""Adding nodes to a graph, with the fake values that the analyses rely on."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from ..ir import Op, sizes
from ..ir import torch_internals as internals
from ..ir.sizes import expression
from .effects import aliases, is_pure, may_write, note_moved_memory, storages
from .nodes import Decline, aten, fake_mode_of, is_size, is_tensor, notes_of, number, schema_of, shape, value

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


class Builder:
    """Inserts nodes before `anchor`, with their fake values and the source line of `origin`, by default the anchor.

    `build.mul(a, b)` calls the ATen op of that name. Sympy expressions may stand for sizes.
    """

    def __init__(self, anchor: fx.Node, origin: fx.Node | None = None) -> None:
        self.anchor, self._origin = anchor, origin or anchor
        self.graph = anchor.graph
        self._fake_mode = fake_mode_of(self.graph)

    def __getattr__(self, name: str) -> Callable[..., fx.Node]:
        return functools.partial(self.call, getattr(aten, name))

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._argument)
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), value)
        target = internals.overload_for(target, fake_args, fake_kwargs)
        result = self._evaluate(target, fake_args, fake_kwargs)
        with self.graph.inserting_before(self.anchor):
            node = self.graph.call_function(target, args, kwargs)
        node.meta.update(val=result, stack_trace=self._origin.meta.get("stack_trace"))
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

    def wrapped(self, indices: fx.Node, size: Any) -> fx.Node:
        """`indices`, with the negative ones counted from the end of a dimension of `size`."""
        return self.where(self.lt(indices, 0), self.add(indices, size), indices)

    def like(self, new: fx.Node, old: fx.Node) -> fx.Node:
        """`new` in the type of `old` and laid out alike, since a later `view` may depend on that."""
        new = self.cast(new, value(old).dtype)
        if _same_layout(value(new), value(old)):
            return new
        order = sorted(range(value(old).ndim), key=lambda dim: -sizes.example_size(value(old).stride(dim)))
        dense = self.contiguous(self.permute(new, order))
        return self.permute(dense, [order.index(dim) for dim in range(len(order))])

    def replace_onwards(self, old: fx.Node, new: fx.Node) -> None:
        """Puts `new` in the place of `old` for what follows the anchor."""
        later = Builder(self.anchor.next, self._origin).alias(old)
        old.replace_all_uses_with(later, lambda user: later < user)
        self.replace(later, new)
        self.graph.erase_node(later)

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Puts `new` in the place of `old`, laid out alike."""
        new = self.like(new, old)
        views = [node for node in aliases(old) if old < node]
        users = {user for view in (old, *views) for user in view.users}
        old.replace_all_uses_with(new)
        # The analyses know memory by the fake values, so the views of `old` must now be views of `new`.
        for view in views:
            view.meta["val"] = self._evaluate(view.target, *fx.map_arg((view.args, view.kwargs), value))
        if any(map(may_write, users)):
            note_moved_memory(self.graph)
        if not _same_layout(value(new), value(old)):
            for user in sorted(users.difference(views)):
                self._keep_a_copy(user, new)

    def _keep_a_copy(self, node: fx.Node, dense: fx.Node) -> None:
        """`contiguous` and `reshape` copy a tensor with gaps, but may view the dense one that has taken its place."""
        if not (is_tensor(node) and is_pure(node) and schema_of(node) and schema_of(node).returns[0].alias_info):
            return
        before, node.meta["val"] = (
            value(node),
            self._evaluate(node.target, *fx.map_arg((node.args, node.kwargs), value)),
        )
        if storages(node) != storages(dense):
            node.meta["val"] = before
            return
        copy = Builder(node.next, node).clone(node)
        node.replace_all_uses_with(copy, lambda user: user is not copy)
        copy.meta["val"] = before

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
    notes = notes_of(graph)
    if "size_inputs" not in notes:
        notes["size_inputs"] = {number(node): node for node in graph.find_nodes(op="placeholder") if is_size(node)}
    return notes["size_inputs"]


def _same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(expression(size) == 1 or expression(x) == expression(y) for size, x, y in strides)

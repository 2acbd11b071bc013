"""Sees through what a model does to the router's choice before its experts get it.

Under expert parallelism each rank renumbers the ids and zeroes the weights of other ranks' experts. The router can
give only so many ids, so the renumbering is proved by running it on all of them, however it is spelled.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...ir.torch_internals import real_tensors
from ..analysis.access import Access
from ..analysis.tracer import Tracer
from ..graph import arguments, is_tensor, number, op_name, shape, value

_ELEMENTWISE = frozenset({
    "add", "sub", "rsub", "mul", "div", "floor_divide", "__floordiv__", "remainder", "fmod", "clamp", "clamp_min",
    "clamp_max", "where", "masked_fill", "eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_not",
    "bitwise_and", "bitwise_or", "bitwise_not", "__and__", "__or__",
})  # fmt: skip
# A renumbering takes a handful. The limit keeps the recursion shallow.
_MOST_NODES = 64


class Routing(NamedTuple):
    ids: Access
    weights: Access


class _Unknown(Exception):
    pass


class _Table:
    """Values that depend on one top-k's indices alone, listed for each index that it can give."""

    def __init__(self, tracer: Tracer, candidates: int) -> None:
        self.tracer, self.candidates = tracer, candidates
        self.choice: Access | None = None
        self._known: dict[Access, Tensor] = {}
        self._budget = _MOST_NODES

    def of(self, access: Access) -> Tensor:
        access = self.tracer.look(access)
        if access not in self._known:
            self._budget -= 1
            if self._budget < 0:
                raise _Unknown
            self._known[access] = self._computed(access)
        return self._known[access]

    def _computed(self, access: Access) -> Tensor:
        node, name = access.node, self.tracer.computed_by(access)
        if name == "getitem" and node.args[1] == 1 and op_name(topk := node.all_input_nodes[0]) == "topk":
            given = arguments(topk)
            if self.choice not in (None, access) or shape(given["self"])[given["dim"]] != self.candidates:
                raise _Unknown
            self.choice = access
            return torch.arange(self.candidates, device="cpu")
        if (constant := self.tracer.constant(access)) is not None:
            return torch.tensor(constant, device="cpu").to(access.dtype)
        if name not in _ELEMENTWISE or access.dtype.is_floating_point:
            raise _Unknown
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda argument: self._argument(access, argument))
        try:
            return node.target(*args, **kwargs)  # type: ignore[operator]
        except RuntimeError:  # a division by zero, for an index that may never come
            raise _Unknown from None

    def _argument(self, access: Access, argument: fx.Node) -> Any:
        if is_tensor(argument):
            return self.of(self.tracer.argument(access, argument)).to(value(argument).dtype)
        if not number(argument).is_Integer:
            raise _Unknown
        return int(number(argument))


def routers_choice(
    tracer: Tracer, local: Routing, experts: int, rank: int = 0, ranks: int = 1, looked_up: bool = False
) -> Routing | None:
    """The routing over all ranks' experts, if `local` is exactly its part for the `experts` that `rank` holds.

    Ids by which weights are `looked_up` must all name an expert, even those of other ranks.
    """
    table = _Table(tracer, experts * ranks)
    with real_tensors():
        try:
            ids = table.of(local.ids)
        except _Unknown:
            return None
        weights, zeroed = local.weights, torch.zeros(table.candidates, dtype=torch.bool, device="cpu")
        while tracer.computed_by(masked := tracer.look(weights)) == "masked_fill":
            inner, condition, fill = (tracer.argument(masked, argument) for argument in masked.node.args)
            try:
                if tracer.constant(fill) != 0:
                    break
                weights, zeroed = inner, zeroed | table.of(condition)
            except _Unknown:
                break
        wanted = torch.arange(table.candidates, device="cpu") - rank * experts
        owned = (wanted >= 0) & (wanted < experts)
        exact = bool(torch.where(owned, (ids == wanted) & ~zeroed, zeroed | (ids >= experts)).all())
        exact &= not looked_up or bool(((ids >= 0) & (ids < experts)).all())
    return Routing(table.choice, weights) if exact and table.choice is not None else None

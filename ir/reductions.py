"""Finds the cross-rank sums in a graph."""

from typing import Any

from torch import fx

_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d")
_SUMS = ("all_reduce", "allreduce", "reduce_scatter", "_reduce_scatter")
# Through these a value is still the same term of a sum, up to layout, rounding and a factor.
_LINEAR = frozenset({
    "view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze",
    "alias", "detach", "contiguous", "clone", "to", "_to_copy", "type_as", "transpose", "permute", "t", "slice",
    "narrow", "select", "cat", "pad", "constant_pad_nd", "copy", "add", "sub", "neg", "mul", "div",
})  # fmt: skip


def _name(node: fx.Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def collective(node: Any) -> str:
    """The name of a collective of torch's, or "" for any other node."""
    return _name(node) if getattr(getattr(node, "target", None), "namespace", None) in _NAMESPACES else ""


def summing_group(node: Any) -> str | None:
    """The name of the group, if `node` is an all-reduce that adds."""
    if collective(node) != "all_reduce" or len(node.args) != 3 or node.args[1] != "sum":
        return None
    return node.args[2] if isinstance(node.args[2], str) else None


def reduction_after(*starts: fx.Node) -> fx.Node | None:
    """A cross-rank sum that takes in the value of any of `starts`."""
    seen, pending = set(starts), list(starts)
    while pending:
        for user in pending.pop().users:
            if collective(user).startswith(_SUMS):
                return user
            if user not in seen and _name(user).removesuffix("_") in _LINEAR:
                seen.add(user)
                pending.append(user)
    return None

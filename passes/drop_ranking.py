"""Removes `rank_selection` where only sparse attention sees the selection, which needs neither order nor filling."""

import math

import sympy
import torch
from torch import fx

from ..ir import RankSelection, SparseAttention, op_class
from ..ir.op import named_arguments
from ..ir.sizes import Prover
from ..ir.verifier import nodes_of
from .analysis.views import COPIES, RESHAPES
from .builder import Builder
from .graph import (
    arguments,
    descendants,
    fake_mode_of,
    is_pure,
    is_size,
    is_tensor,
    number,
    op_name,
    shape,
    value,
)
from .manager import Context

_RELABELLING = RESHAPES | COPIES | {"getitem"}
_UNTAGGED_POINTWISE = ("where", "masked_fill", "__and__", "__or__", "floor_divide")
_VISIBILITY = ("key_start", "key_end", "mask", "holes")


def drop_ranking(graph: fx.Graph, context: Context) -> None:
    for node in nodes_of(graph, RankSelection):
        given = named_arguments(node)
        between = sorted(descendants(node, lambda user: op_class(user) is None and not is_size(user) and is_pure(user)))
        between = [user for user in between if not is_size(user)]
        if _ignores_order(node, between) and _ignores_filling(node, between):
            build = Builder(node)
            for user in list(node.users):
                build.replace(user, given["indices" if user.args[1] else "scores"])


def _ignores_order(node: fx.Node, users: list[fx.Node]) -> bool:
    """Whether shuffling each query's selection only shuffles what the attentions get as indices.

    Every tensor on the way is whole runs, one a query, along its last dimension.
    """
    prover = Prover(fake_mode_of(node.graph).shape_env)
    runs: dict[fx.Node, sympy.Expr] = {node: shape(named_arguments(node)["indices"])[-1]}
    for user in users:
        shuffled = [source for source in user.all_input_nodes if source in runs]
        run, name = runs[shuffled[0]], op_name(user)
        if op_class(user) is SparseAttention:
            if shuffled != [named_arguments(user)["indices"]] or not prover.equal(shape(shuffled[0])[-1], run):
                return False
            continue
        if (
            not is_pure(user)
            or not is_tensor(user)
            or not shape(user)
            or len({runs[source] for source in shuffled}) > 1
        ):
            return False
        if name in _RELABELLING:
            allowed = user.args[0] in runs
        elif name in ("pad", "constant_pad_nd"):
            given = arguments(user)
            allowed = len(given["pad"]) == 2 and given.get("mode", "constant") == "constant"
            allowed &= all(prover.at_most(0, number(extra)) for extra in given["pad"])
            allowed, run = allowed and prover.equal(shape(shuffled[0])[-1], run), shape(user)[-1]
        elif name == "searchsorted":
            allowed = shuffled == [arguments(user)["self"]]
        else:
            tensors = filter(is_tensor, user.all_input_nodes)
            allowed = torch.Tag.pointwise in user.target.tags or name in _UNTAGGED_POINTWISE  # type: ignore[union-attr]
            allowed &= all(shape(t) == shape(user) if t in runs else shape(t)[-1:] in ((), (1,)) for t in tensors)
        if not allowed or prover.quotient(shape(user)[-1], run) is None:
            return False
        runs[user] = run
    return True


def _ignores_filling(node: fx.Node, users: list[fx.Node]) -> bool:
    """Whether -1 will do in place of the hidden keys that `torch.topk` returns when too few are visible."""
    indexer = named_arguments(named_arguments(node)["indices"].args[0])
    if all(indexer.get(name) is None for name in _VISIBILITY):
        return True
    if named_arguments(node)["fill"] == -math.inf and _discarded_by_score(node):
        return True
    # Otherwise the indices must arrive as they are, at attentions that hide the same keys anyway.
    attentions = [named_arguments(user) for user in users if op_class(user)]
    return (
        all(user.args[1] == 1 for user in node.users)
        and all(op_class(user) or (op_name(user) in _RELABELLING and value(user).dtype.itemsize >= 4) for user in users)
        and all(shape(given["indices"]) == shape(named_arguments(node)["indices"]) for given in attentions)
        and all(given.get(name) is indexer.get(name) for given in attentions for name in _VISIBILITY)
    )


def _discarded_by_score(node: fx.Node) -> bool:
    """Whether the model only uses the indices after overwriting those whose score is -inf."""

    def origin(argument: object) -> object:
        while isinstance(argument, fx.Node) and op_name(argument) in RESHAPES:
            argument = argument.args[0]
        return argument.args if isinstance(argument, fx.Node) and op_name(argument) == "getitem" else None

    for user in descendants(node, lambda user: origin(user) == (node, 1)):
        if origin(user) is not None or is_size(user) or (op_name(user) in RESHAPES and origin(user.args[0]) is None):
            continue
        if op_name(user) != "masked_fill" or origin(user.args[0]) != (node, 1):
            return False
        test: fx.Node = user.args[1]  # type: ignore[assignment]
        is_hidden = op_name(test) == "isneginf" or (op_name(test) == "eq" and test.args[1] == -math.inf)
        if not is_hidden or origin(test.args[0]) != (node, 0):
            return False
    return True

"""Removes `rank_selection` where only sparse attention sees the selection, which needs neither order nor filling."""

import math
from typing import NamedTuple

import sympy
from torch import fx

from ..ir import RankSelection, SparseAttention, op_class
from ..ir.index_checks import CheckIndices
from ..ir.op import named_arguments
from ..ir.sizes import Prover
from ..ir.verifier import nodes_of
from .analysis.views import BROADCASTS, CONCATENATIONS, COPIES, PADS, RESHAPES
from .builder import Builder
from .graph import (
    Writes,
    arguments,
    aten,
    descendants,
    fake_mode_of,
    is_pointwise,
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
_VISIBILITY = ("key_start", "key_end", "mask", "holes")


def drop_ranking(graph: fx.Graph, context: Context) -> int:
    writes, matches = Writes(graph), 0
    for node in nodes_of(graph, RankSelection):
        given = named_arguments(node)
        between = sorted(descendants(node, lambda user: op_class(user) is None and not is_size(user) and is_pure(user)))
        between = [user for user in between if not is_size(user)]
        if _ignores_order(node, between) and _ignores_filling(node, between, writes):
            matches += 1
            build = Builder(node)
            for user in list(node.users):
                build.replace(user, given["indices" if user.args[1] else "scores"])
    return matches


class _Runs(NamedTuple):
    """A tensor that is whole runs of `length` along its last dimension, one a query, each shuffled within itself.

    Tensors with the same `origin` are shuffled alike. If `spread`, one more dimension follows, which is not shuffled.
    """

    length: sympy.Expr
    origin: fx.Node
    spread: bool = False


def _ignores_order(node: fx.Node, users: list[fx.Node]) -> bool:
    """Whether shuffling each query's selection only shuffles what the attentions get as indices."""
    prover = Prover(fake_mode_of(node.graph).shape_env)
    known = {node: _Runs(shape(named_arguments(node)["indices"])[-1], node)}
    for user in users:
        if op_class(user) is CheckIndices:
            continue
        shuffled = [source for source in user.all_input_nodes if source in known]
        runs = known[shuffled[0]]
        if op_class(user) is SparseAttention:
            is_whole = not runs.spread and prover.equal(shape(shuffled[0])[-1], runs.length)
            if shuffled != [named_arguments(user)["indices"]] or not is_whole:
                return False
            continue
        if not is_pure(user) or not is_tensor(user) or not shape(user) or any(known[s] != runs for s in shuffled):
            return False
        after = _after(prover, user, shuffled, runs)
        if after is None or prover.quotient(shape(user)[-1 - after.spread], after.length) is None:
            return False
        known[user] = after
    return True


def _after(prover: Prover, node: fx.Node, shuffled: list[fx.Node], runs: _Runs) -> _Runs | None:
    name = op_name(node)
    if is_pointwise(node):
        dim = -1 - runs.spread
        others = [source for source in node.all_input_nodes if is_tensor(source) and source not in shuffled]
        alike = all(shape(source)[: dim + 1 or None] == shape(node)[: dim + 1 or None] for source in shuffled)
        return runs if alike and all(shape(t)[dim : dim + 1 or None] in ((), (1,)) for t in others) else None
    if node.target is aten.view.dtype:
        return None
    if name in _RELABELLING and node.args[0] in shuffled:
        if name in RESHAPES and runs.spread:
            # A pooled indexer selects groups, and lists the tokens of each.
            return _Runs(runs.length * shape(shuffled[0])[-1], node)
        spreads = name in RESHAPES and shape(node) == (*shape(shuffled[0]), 1) and runs.length != 1
        return runs._replace(spread=True) if spreads else runs
    if runs.spread:
        return None
    if name in BROADCASTS:
        return runs if shuffled == [node.args[0]] and shape(node)[-1] == shape(shuffled[0])[-1] else None
    if name == "searchsorted":
        return runs if shuffled == [arguments(node)["self"]] else None
    if name in PADS:
        given = arguments(node)
        extends = len(given["pad"]) == 2 and given.get("mode", "constant") == "constant"
        extends &= all(prover.at_most(0, number(extra)) for extra in given["pad"])
    else:
        extends = name in CONCATENATIONS and not (arguments(node)["dim"] + 1) % len(shape(node))
    return _Runs(shape(node)[-1], node) if extends and all(shape(s)[-1] == runs.length for s in shuffled) else None


def _ignores_filling(node: fx.Node, users: list[fx.Node], writes: Writes) -> bool:
    """Whether -1 will do in place of the hidden keys that `torch.topk` returns when too few are visible."""
    selecting = named_arguments(node)["indices"].args[0]
    indexer = named_arguments(selecting)
    hiding = [indexer[name] for name in _VISIBILITY if indexer.get(name) is not None]
    if not hiding:
        return True
    ranking = named_arguments(node)
    if ranking["fill"] == -math.inf and ranking["others"] is None and _discarded_by_score(node):
        return True
    # Otherwise the indices must arrive as they are, at attentions that hide the same keys anyway.
    attentions = [user for user in users if op_class(user) is SparseAttention]
    readings = list(map(named_arguments, attentions))
    return (
        all(user.args[1] == 1 for user in node.users)
        and all(
            user in attentions or (op_name(user) in _RELABELLING and value(user).dtype.itemsize >= 4) for user in users
        )
        and all(shape(given["indices"]) == shape(named_arguments(node)["indices"]) for given in readings)
        and all(given.get(name) is indexer.get(name) for given in readings for name in _VISIBILITY)
        and not any(writes.between(tensor, selecting, attention) for tensor in hiding for attention in attentions)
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

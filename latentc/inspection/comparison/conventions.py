"""Where eager's result is arbitrary, the original graph follows latentc's conventions. docs/limits.md lists them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...lowering.comparison import largest_in_rows
from ...passes.analysis.lineage import origin
from ...passes.graph import arguments, op_name, value

RANKINGS = ("topk", "sort", "argsort")


def _is_hidden(scores: Tensor, node: fx.Node) -> Tensor:
    """A score that was added to its dtype's minimum may lie a little above it."""
    dtype = value(origin(node)).dtype
    return scores <= 0.99 * torch.finfo(dtype if dtype.is_floating_point else scores.dtype).min


def with_zeros_for_blind_queries(node: fx.Node, values: dict[fx.Node, Any], result: Any) -> Any:
    """A softmax's or an SDPA's `result`, in which a query that sees no key gives zeros."""
    if op_name(node).endswith("softmax") and "log" not in op_name(node):
        source, dim = arguments(node)["self"], arguments(node)["dim"]
    elif op_name(node) == "scaled_dot_product_attention" and arguments(node)["attn_mask"] is not None:
        source, dim = arguments(node)["attn_mask"], -1
    else:
        return result
    scores = values[source]
    hidden = _is_hidden(scores, source) if scores.is_floating_point() else ~scores
    return result.masked_fill(hidden.all(dim, keepdim=True), 0)


def with_ties_as_chosen(node: fx.Node, scores: Tensor, result: Any, choices: Sequence[Tensor], tolerance: float) -> Any:
    """A ranking's `result`, in which scores that differ by no more than rounding are ranked as in one of `choices`.

    Those are the indices of the rewritten graph's rankings at the same line, with -1 for none. The fittest is taken.
    """
    given = arguments(node)
    indices = result if isinstance(result, Tensor) else result[1]
    if not scores.is_floating_point() or not scores.ndim or not indices.numel():
        return result
    rows, own = scores.movedim(given["dim"], -1), indices.movedim(given["dim"], -1)
    keys, count = rows.shape[-1], own.shape[-1]
    layouts = [each[..., :count].long() for choice in choices for each in _layouts(choice, given["dim"], own)]
    if not layouts:
        return result
    chosen = max(layouts, key=lambda each: int(_marks(each, keys).gather(-1, own[..., : each.shape[-1]]).sum()))
    merit = rows.double() if given.get("largest", given.get("descending")) else -rows.double()
    merit = merit.masked_fill(_is_hidden(rows, given["self"]) & (merit < 0), -torch.inf)
    merit = merit.nan_to_num(torch.inf, torch.inf, -torch.inf)
    slack = tolerance * largest_in_rows(merit) + torch.finfo(torch.float32).tiny
    ranked = (merit + slack * _marks(chosen, keys)).topk(count).indices
    # Where the whole order is a fair one, as from `rank_selection`, it is taken too.
    start = ranked[..., : chosen.shape[-1]]
    theirs, best = merit.gather(-1, chosen.clamp(0, keys - 1)), merit.topk(start.shape[-1]).values
    is_fair = ((theirs == best) | ((theirs - best).abs() <= slack)).all(-1) & (
        _marks(chosen, keys).sum(-1) == start.shape[-1]
    )
    start.copy_(chosen.where(is_fair[..., None], start))
    indices.copy_(ranked.movedim(-1, given["dim"]))
    if not isinstance(result, Tensor):
        result[0].copy_(scores.gather(given["dim"], indices))
    return result


def _layouts(choice: Tensor, dim: int, like: Tensor) -> Iterator[Tensor]:
    """A sort keeps the model's axes. The ops' results are `[batch, queries, k]`, however the model orders its rows."""
    if choice.ndim == like.ndim and choice.movedim(dim, -1).shape[:-1] == like.shape[:-1]:
        yield choice.movedim(dim, -1)
    axes = range(like.ndim - 1)
    for order in itertools.permutations(axes) if choice.shape[:-1].numel() == like.shape[:-1].numel() else ():
        yield choice.reshape(*(like.shape[axis] for axis in order), -1).movedim(tuple(axes), order)


def _marks(indices: Tensor, keys: int) -> Tensor:
    """Whether each key is among `indices`."""
    places = indices.where((indices >= 0) & (indices < keys), keys)
    return places.new_zeros(*places.shape[:-1], keys + 1).scatter(-1, places, 1)[..., :keys].bool()

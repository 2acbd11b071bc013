"""Which keys a query sees, and what the others lose. Masks are `[batch, queries, keys]`, or broadcast to that."""

import torch

from tests.generated.program import within
from tests.generated.scales import constant


def positions(p, t):
    """Those of the keys and of the queries, as the program compares them."""
    dtype = getattr(torch, p.position_type)
    keys, queries = torch.arange(p.keys), t["positions"][:, None]
    if p.origin:
        top = 2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max
        origin = {"top": int(top) - p.start, "bottom": -int(top), "large": int(top) // 2}[p.origin]
        keys, queries = keys + origin, queries + origin
    return (keys, queries) if dtype == torch.int64 else (keys.to(dtype), queries.to(dtype))


def visible_keys(p, t):
    """A bool mask, or else an additive one."""
    if p.mask == "float input" and p.selection == "none":
        return None, t["additive"][..., : p.keys]
    keys, queries = positions(p, t)
    if p.mask == "tril":
        visible = torch.ones(p.queries, p.keys, dtype=torch.bool).tril(p.start)
    elif p.mask == "window":
        visible = (keys <= queries) & (queries - keys < 3)
    elif p.mask == "padding":
        visible = (keys <= queries) & ~(torch.arange(p.keys) < t["padding"][:, None, None])
    else:
        visible = t["visible"][..., : p.keys] if p.mask == "bool input" else keys <= queries
    if p.bound is not None:
        visible = visible & _within_bound(p, t, keys, queries)
    if p.miss == "mask reversed" and p.selection == "none":
        visible = visible.flip(-1)
    return visible[..., :1] if p.broadcast == "mask" and p.selection == "none" else visible, None


def _within_bound(p, t, keys, queries):
    bound = t["bound"] if p.bound_is_input else p.bound
    if p.bound_form == "ahead":
        return keys - queries <= bound
    if p.bound_form == "behind":
        return queries - keys < bound
    if p.bound_form == "end":
        return keys <= queries + bound
    if p.bound_form == "start":
        return keys >= queries - bound
    return keys + bound > queries if p.bound_form == "shifted keys" else ~(keys - queries < -bound)


def rejoined(p, tensor, dim, is_mask=False):
    cut = p.cut + (is_mask and p.parted == "elsewhere")
    if tensor is None or not p.cut or tensor.shape[dim] != p.keys:
        return tensor
    return torch.cat([part.clone() for part in tensor.split([cut, p.keys - cut], dim)], dim)


def penalised(p, t, scores, penalty, heads=False):
    """`scores`, which may be None, with `penalty` at the keys that are not preferred."""

    def read(name):
        return t[name][:, None, :, : p.keys] if heads else t[name][..., : p.keys]

    dtype, form = getattr(torch, p.penalty_type or p.precision), p.penalty_form
    preferred, fitting = read("preferred"), within(penalty, dtype)
    factor = penalty if dtype.is_floating_point else int(fitting)
    if p.key_bias:
        scores = read("key_bias") if scores is None else scores + read("key_bias")
    if form == "overwrite" and scores is not None:
        return torch.where(preferred, scores, within(penalty, p.dtype))
    if form == "product":
        term = (~preferred).to(dtype) * factor
    elif form == "one minus":
        term = (1 - preferred.to(dtype)) * factor
    elif form == "difference":
        term = (torch.ones_like(read("keep")) - read("keep")) * penalty
    elif form == "minus one":
        term = (read("keep") - 1) * -penalty
    elif form == "distributed":
        term = factor - preferred.to(dtype) * factor
    elif form == "where":
        term = torch.where(preferred, 0.0, fitting).to(dtype)
    elif form == "triangle":
        term = torch.full((p.queries, p.keys), fitting, dtype=dtype).triu(p.start - 1)
    elif form == "input":
        term = read("penalties")
    else:
        term = torch.zeros(preferred.shape, dtype=dtype).masked_fill(~preferred, fitting)
    return (term if scores is None else scores + term).to(p.dtype)


def hidden(p, scores, visible):
    fill = p.hidden_score
    if p.constant and p.constant_use == "fill":
        return torch.where(visible, scores, constant(p))
    if p.hiding == "where":
        return torch.where(visible, scores, fill)
    if p.hiding == "add":
        scores += torch.zeros(visible.shape, dtype=p.dtype).masked_fill(~visible, fill)
        return scores
    if p.hiding == "assign":
        scores[~visible.expand(scores.shape)] = fill
        return scores
    if p.hiding == "subtract":
        return scores - (1 - visible.to(p.dtype)) * min(-fill, torch.finfo(p.dtype).max)
    return scores.masked_fill(~visible, fill) if p.hiding == "masked_fill" else scores.masked_fill_(visible == 0, fill)

"""From scores `[batch, heads, queries, keys]` to weights."""

import math

import torch
import torch.nn.functional as F

from tests.generated.program import POWERS

_OF_POWERS = ("normalised over another axis", "large epsilon", "high clamp", "high floor", "sink not shifted")


def ramp(p, end, scores):
    return torch.linspace(0, end, scores.shape[-1], dtype=p.dtype)


def normalised(p, t, scores, visible):
    """The weights, and what their product with the values has yet to be divided by, if anything."""
    dim, divisor = {"softmax over queries": -2, "softmax over heads": 1}.get(p.miss, -1), None
    sinks, is_spelt = t["per_head"][:, None, None], p.softmax in POWERS or p.miss in _OF_POWERS
    in_sum = p.miss == "sink not shifted" or (p.sink and p.sink_in_sum and is_spelt)
    if p.sink and not in_sum:
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    if p.miss == "shift by key":
        scores = scores - ramp(p, 2, scores)
    if is_spelt:
        weights, divisor = _powers(p, scores, dim, sinks if in_sum else None)
        if not p.normalised_late or dim != -1 or p.form == "one einsum" or (p.sink and not in_sum) or not p.keys > 1:
            weights, divisor = weights * divisor.reciprocal() if p.softmax == "reciprocal" else weights / divisor, None
    elif p.softmax == "logsumexp":
        weights = torch.exp(scores - scores.logsumexp(dim).unsqueeze(dim))
    elif p.softmax == "log_softmax":
        weights = scores.log_softmax(dim).exp()
    else:
        wider = torch.float32 if p.dtype.itemsize == 2 else torch.float64
        weights = F.softmax(scores, dim, dtype=wider if p.softmax == "wider" else None).to(p.dtype)
    weights = weights[..., :-1] if p.sink and not in_sum else weights
    if p.softmax == "nan_to_num":
        weights = weights.nan_to_num()
    if p.softmax == "zeroed again" and visible is not None and p.hiding != "subtract":
        weights = weights.masked_fill(~visible, 0)
    if p.miss == "weights zeroed":
        weights = weights.masked_fill(torch.arange(weights.shape[-1]) == 0, 0)
    return weights * ramp(p, 1, weights) if p.miss == "weights scaled by key" else weights, divisor


def _powers(p, scores, dim, sinks):
    top = scores.max(dim, keepdim=True).values
    if p.miss == "high floor":
        top = top.clamp_min(3)
    elif p.softmax == "floored":
        top = top.clamp_min(max(-1e30, torch.finfo(p.dtype).min))
    elif p.softmax == "guarded":
        top = top.masked_fill(top == -math.inf, 0)
    powers = (scores - top).exp()
    total = powers.sum(1 if p.miss == "normalised over another axis" else dim, keepdim=True)
    if sinks is not None:
        total = total + (sinks if p.miss == "sink not shifted" else sinks - top).exp()
    if p.miss == "large epsilon":
        return powers, total + 0.1
    if p.miss in ("high clamp", "high floor"):
        return powers, total.clamp_min(1.5 if p.miss == "high clamp" else 0.5)
    if p.softmax == "guarded":
        return powers, total + torch.finfo(p.dtype).eps / 4
    return powers, total.clamp_min(torch.finfo(p.dtype).tiny) if p.softmax == "floored" else total

"""A sparse attention's choice of keys: the indexer that makes it, and the mask that it is scattered to."""

import math

import torch
import torch.nn.functional as F

from tests.generated.caches import cached
from tests.generated.masks import penalised
from tests.generated.program import PAGED, RANKED, SCALE
from tests.generated.scales import restored, times_constant


def ranked(p, t, visible, also_returned):
    """The best keys' indices, and their scores if the spelling gives those."""
    keys = restored(p, "index_keys", cached(p, t, t["index_keys"], t["index_new"], also_returned))
    q, weights = restored(p, "index_q", t["index_q"]), t["index_weights"]
    activation = F.gelu if p.miss == "gelu in the indexer" else F.relu
    if p.core == "matmul" and not p.broadcast:
        scores = (weights[:, :, None] @ activation(q @ keys.mT[:, None])).squeeze(2)
    else:
        scores = (activation(torch.einsum("bqhd,bsd->bqhs", q, keys) * SCALE) * weights[..., None]).sum(2)
    scores = restored(p, "index_q", restored(p, "index_keys", scores, after=True), after=True)
    if p.miss == "index scale by query":
        scores = scores * t["key_bias"][..., : p.keys]
    elif p.key_scales and p.write not in PAGED:
        scores = scores * t["key_bias"][:, :1, : p.keys]
    scores = times_constant(p, "index scores", scores)
    if p.index_penalty is not None:
        scores = penalised(p, t, scores, p.index_penalty)
    smallest, k = p.miss == "smallest scores", min(p.top_k, p.keys)
    scores = scores.masked_fill(~visible, math.inf if smallest else p.hidden_score)
    if p.selection == "topk":
        best, indices = scores.topk(k, largest=not smallest)
        return indices, best
    if p.selection == "sort":
        best, indices = scores.sort(dim=-1, descending=not smallest, stable=True)
        return indices[..., :k], best[..., :k]
    return scores.argsort(-1, descending=not smallest)[..., :k], None


def selected(p, t, visible, also_returned):
    """What is left of `visible`, and an additive mask if the selection is spelt as one."""
    indices, best = ranked(p, t, visible, also_returned) if p.selection in RANKED else (t["indices"], None)
    if p.miss == "selection returned":
        also_returned += [indices[..., 0] + 0] if best is None else [indices[..., 0] + 0, best]
    elif p.miss == "selection by place":
        indices = indices[..., :1]
    shape = p.batch, p.queries, p.keys
    if p.miss == "selection inverted":
        others = torch.ones(shape, dtype=torch.bool).scatter(-1, indices, False)
        return visible & others | (torch.arange(p.keys) == t["positions"][:, None]), None
    if p.cut:
        picked = torch.zeros((*shape[:2], p.keys - p.cut), dtype=torch.bool).scatter(
            -1, indices % (p.keys - p.cut), True
        )
        first, second = visible.expand(shape).split([p.cut, p.keys - p.cut], -1)
        return torch.cat([first, second & picked], -1), None
    if p.miss == "picks overwritten":
        counts = (torch.arange(indices.shape[-1]) != 0).expand(indices.shape)
        return visible & torch.zeros(shape, dtype=torch.bool).scatter(-1, indices, counts), None
    if p.scattering == "assigned":
        picked = torch.zeros(shape, dtype=torch.bool)
        picked[torch.arange(p.batch)[:, None, None], torch.arange(p.queries)[:, None], indices] = True
        return visible & picked, None
    if p.scattering == "amax":
        marks = torch.zeros(indices.shape, dtype=p.dtype).masked_fill(indices < 0, p.hidden_score)
        mask = torch.full(shape, p.hidden_score, dtype=p.dtype)
        return visible, mask.scatter_reduce_(-1, indices.clamp(min=0), marks, "amax")
    if p.scattering == "matched":
        return visible & (indices[..., None] == torch.arange(p.keys)).any(-2), None
    if p.scattering == "additive":
        return visible, torch.full(shape, p.hidden_score, dtype=p.dtype).scatter_(-1, indices, 0)
    if p.scattering == "true":
        return visible & torch.zeros(shape, dtype=torch.bool).scatter_(-1, indices, True), None
    if p.scattering == "counted":
        ones = torch.ones(indices.shape, dtype=torch.int32)
        return visible & (torch.zeros(shape, dtype=torch.int32).scatter_add(-1, indices, ones) > 0), None
    return ~(torch.ones(shape, dtype=torch.bool).scatter(-1, indices, False) | ~visible), None


def gathered(p, t, rows):
    """The selected rows of `[batch, keys, width]`, as `[batch * queries, top_k, width]`."""
    indices = t["indices"]
    if p.scattering in ("true", "false"):
        return rows[torch.arange(p.batch)[:, None, None], indices].flatten(0, 1)
    picked = rows.gather(1, indices.flatten(1)[..., None].expand(-1, -1, rows.shape[-1]))
    return picked.view(p.batch * p.queries, p.top_k, -1)

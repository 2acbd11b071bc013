"""Runs the layer that a `Program` describes. Here and in its parts, `p` is the program and `t` its tensors by name."""

import torch

from tests.generated.attention import attention
from tests.generated.experts import experts
from tests.generated.inputs import OWN_CACHES, OWN_STEP
from tests.generated.masks import visible_keys
from tests.generated.selections import ranked


def layer(p, t):
    """A list of results, which is empty if the layer only writes to its arguments."""
    results = _one_layer(p, t)
    if p.second_layer:
        own = OWN_STEP + (OWN_CACHES if p.second_layer == "own caches" else ())
        results += _one_layer(p, t | {name: t[f"{name}_2"] for name in own if name in t})
    return results


def _one_layer(p, t):
    also_returned = []
    if p.counter and p.subject != "experts":
        t = t | {"positions": torch.arange(p.queries) + t["length"]}
        t["length"].add_(p.queries)
    if p.subject == "indexer":
        indices, best = ranked(p, t, visible_keys(p, t)[0], also_returned)
        return [indices, *also_returned] if best is None else [indices, best, *also_returned]
    out = experts(p, t) if p.subject == "experts" else attention(p, t, also_returned)
    if p.outlet in ("returned", "detached"):
        return [out.detach() if p.outlet == "detached" else out, *also_returned]
    residual = t["residual"][: out.numel()].view(out.shape)
    if p.outlet == "add_":
        residual.add_(out)
    elif p.outlet == "copy_":
        residual.copy_(out)
    else:
        residual[..., 0] = out[..., 0]
    return also_returned

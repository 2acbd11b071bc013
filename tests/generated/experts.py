"""Routed experts, with a row for each pair of a token and an expert."""

import torch
import torch.nn.functional as F

from tests.generated.scales import restored


def experts(p, t):
    hidden = restored(p, "hidden", t["hidden"])
    ids, weights = _routing(p, t, hidden)
    tokens, slots = ids.shape
    if p.expert_core == "einsum":
        gate, up = (torch.einsum("tkwd,td->tkw", t[name][ids], hidden) for name in ("gate", "up"))
        out = torch.einsum("tkdw,tkw->tkd", t["down"][ids], _gated(p, gate, up))
    elif p.expert_core == "sorted":
        ordered, order = ids.reshape(-1).sort()
        out = _by_row(p, t, hidden[order // slots], ordered)[order.argsort()].view(tokens, slots, -1)
    else:
        out = _by_row(p, t, hidden.repeat_interleave(slots, 0), ids.reshape(-1)).view(tokens, slots, -1)
    out = restored(p, "route_weights", (out * weights[..., None]).sum(1), after=True)
    if p.shared_expert:
        gate, up = F.linear(hidden, t["shared_gate"]), F.linear(hidden, t["shared_up"])
        out = out + F.linear(_gated(p, gate, up), t["shared_down"])
    return out


def _routing(p, t, hidden):
    if p.routing == "given":
        return t["expert_ids"], restored(p, "route_weights", t["route_weights"])
    logits = restored(p, "hidden", F.linear(hidden, t["router"]), after=True)
    weights, ids = logits.softmax(-1).topk(min(p.top_k, p.experts))
    return ids, weights / weights.sum(-1, keepdim=True) * 2.5 if p.routing == "renormalised" else weights


def _by_row(p, t, rows, ids):
    def product(name, rows):
        return torch.bmm(t[name][ids], rows[..., None]).squeeze(-1)

    gate, up = (
        product("gate_up", rows).chunk(2, -1)
        if p.expert_core == "fused"
        else (product("gate", rows), product("up", rows))
    )
    return product("down", _gated(p, gate, up))


def _gated(p, gate, up):
    gate, up = restored(p, "hidden", gate, after=True), restored(p, "hidden", up, after=True)
    if p.activation == "clamped":
        gate, up = gate.clamp(max=1.0), up.clamp(-1.0, 1.0)
    return (F.gelu(gate, approximate="tanh") if p.activation == "gelu" else F.silu(gate)) * up

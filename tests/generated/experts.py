"""Routed experts, with a row for each pair of a token and an expert."""

import torch
import torch.nn.functional as F

from tests.generated.scales import restored


def experts(p, t):
    hidden = restored(p, "hidden", t["hidden"])
    ids, weights = _routing(p, t, hidden)
    tokens, slots = ids.shape
    ids, weights, order = ids.reshape(-1), weights.expand(tokens, slots).reshape(-1, 1), None
    if p.expert_core in ("sorted", "grouped"):
        ids, order = ids.sort()
        owners, weights = order // slots, weights[order]
    else:
        owners = torch.arange(tokens).repeat_interleave(slots)
    if p.expert_miss == "weights of other rows":
        weights = weights.flip(0)
    rows = hidden.repeat_interleave(slots, 0) if order is None else hidden[owners]
    if p.expert_miss == "weighted inputs":
        rows, weights = rows * weights, torch.ones_like(weights)
    out = _by_row(p, t, rows, ids, weights if p.combination == "weighted first" else None)
    out = restored(p, "route_weights", _combined(p, out, weights, owners, order, (tokens, slots, -1)), after=True)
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


def _by_row(p, t, rows, ids, weights):
    ends = _ends(p, ids).int() if p.is_grouped else None

    def product(name, rows):
        if p.is_grouped:
            return torch._grouped_mm(rows, t[name].mT, offs=ends)
        if p.expert_core == "einsum":
            return torch.einsum("rod,rd->ro", t[name][ids], rows)
        return torch.bmm(t[name][ids], rows[..., None]).squeeze(-1)

    gate, up = (
        product("gate_up", rows).chunk(2, -1)
        if p.expert_core == "fused"
        else (product("gate", rows), product("up", rows))
    )
    inner = _gated(p, gate, up + 0.5 if p.expert_miss == "bias" else up)
    return product("down", inner if weights is None else inner * weights)


def _ends(p, ids):
    if p.counting == "searchsorted":
        return torch.searchsorted(ids, torch.arange(p.experts), right=True)
    counts = F.one_hot(ids, p.experts).sum(0) if p.counting == "one_hot" else ids.float().histc(p.experts, 0, p.experts)
    return counts.cumsum(0)


def _combined(p, out, weights, owners, order, by_token):
    if p.expert_miss == "other tokens":
        owners = (owners + 1) % by_token[0]
    if p.combination.endswith("_add") or p.expert_miss == "other tokens":
        total = out.new_zeros(by_token[0], out.shape[1])
        if p.combination == "scatter_add":
            return total.scatter_add(0, owners[:, None].expand(out.shape), out * weights)
        return total.index_add_(0, owners, out * weights)
    if p.combination == "einsum" and order is None:
        return torch.einsum("tkd,tk->td", out.view(by_token), weights.view(by_token[:2]))
    out = out if p.combination == "weighted first" else out * weights
    return (out if order is None else out[order.argsort()]).view(by_token).sum(1)


def _gated(p, gate, up):
    gate, up = restored(p, "hidden", gate, after=True), restored(p, "hidden", up, after=True)
    if p.activation == "clamped":
        gate, up = gate.clamp(max=1.0), up.clamp(-1.0, 1.0)
    return (F.gelu(gate, approximate="tanh") if p.activation == "gelu" else F.silu(gate)) * up

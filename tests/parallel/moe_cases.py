"""Inputs for the `moe` op, and a float64 oracle that shares no code with its reference or its kernels."""

import dataclasses
import math

import torch

from latentc.ir import Moe
from latentc.runtime.parallel import group_name, shard_experts

ROUTED = ("gate_weight", "up_weight", "down_weight")
PER_TOKEN = ("hidden", "expert_ids", "expert_weights")
ACTIVATIONS = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x * (x > 0),
}


def moe_case(tokens=5, experts=8, top_k=2, size=48, width=24, shared=48, dtype=torch.float32, **settings):
    def matrices(*shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)

    gate, up = matrices(experts, 2 * width, size).chunk(2, 1)
    arguments = dict(
        hidden=torch.randn(tokens, size).to(dtype),
        expert_ids=torch.rand(tokens, experts).topk(top_k).indices,
        expert_weights=torch.rand(tokens, top_k),
        gate_weight=gate,
        up_weight=up,
        down_weight=matrices(experts, size, width),
    )
    if shared:
        arguments["shared_gate_weight"], arguments["shared_up_weight"] = matrices(shared, size), matrices(shared, size)
        arguments["shared_down_weight"] = matrices(size, shared)
    return Moe(**arguments | settings)


def moe_oracle(op):
    """Runs every expert on every token, and weights by a dense routing table."""
    x, activation, limit = op.hidden.double(), ACTIVATIONS[op.activation], op.limit or math.inf
    chosen = op.expert_ids[..., None] == torch.arange(op.gate_weight.shape[0])
    table = op.expert_weights.double()[..., None].where(chosen, 0.0).sum(1)
    gate, up = (torch.einsum("th,ewh->tew", x, weight.double()) for weight in (op.gate_weight, op.up_weight))
    inner = activation(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    out = torch.einsum("tew,ehw->th", inner * table[..., None], op.down_weight.double())
    if op.shared_gate_weight is not None:
        inner = activation(x @ op.shared_gate_weight.double().T) * (x @ op.shared_up_weight.double().T)
        out += inner @ op.shared_down_weight.double().T
    return out


def by_width(op, mesh, names):
    cut = {name: getattr(op, name).chunk(mesh.size(), -1 if "down" in name else -2) for name in names}
    return {name: parts[mesh.get_local_rank()] for name, parts in cut.items()}


def share_of(op, mesh, sharding="experts", shared_partial=False, **settings):
    """This rank's arguments for the layer `op`."""
    if sharding == "experts":
        settings |= {name: shard_experts(getattr(op, name), mesh) for name in ROUTED}
    elif sharding == "partial":
        settings |= by_width(op, mesh, ROUTED)
    if shared_partial:
        settings |= by_width(op, mesh, [f"shared_{name}" for name in ROUTED])
    op = dataclasses.replace(op, group=group_name(mesh), sharding=sharding, shared_partial=shared_partial, **settings)
    return vars(op) | {name: tensor.to(mesh.device_type) for name, tensor in op.tensors().items()}

"""Runs the ops that are nothing but collectives."""

import torch
from torch import Tensor

from ...ir import GatherHeads, GatherShards, MergeShards, ReduceIfNeeded
from ...ir.attention import apply_sinks
from ...ir.moe import ALL_TO_ALL
from ...ir.op import EXECUTORS, Executor
from ...ir.shards import merge_ranks
from .collectives import Ranks, pack, unpack
from .policy import Workload, choose_method


def gather_shards(op: GatherShards) -> tuple[Tensor, ...]:
    ranks = Ranks.named(op.group)
    sequences, rows = op.latent.shape[:2]
    fields = [field.flatten(2).flatten(0, 1) for field in (op.latent, op.rope)]
    gathered = ranks.gather(pack(*fields).unflatten(0, (sequences, rows // op.interleave, op.interleave)))
    joined = gathered.movedim(0, 2).flatten(1, 3)
    if op.shift is not None:
        positions = torch.arange(op.width, device=op.device) - op.shift[:, None]
        inside = positions.clamp(0, joined.shape[1] - 1)
        joined = joined.take_along_dim(inside[..., None].long(), 1).masked_fill_((positions != inside)[..., None], 0)
    results = zip(unpack(joined.flatten(0, 1), *fields), (op.latent, op.rope), strict=True)
    return tuple(result.view(sequences, op.keys, *field.shape[2:]) for result, field in results)


def gather_heads(op: GatherHeads) -> Tensor:
    ranks = Ranks.named(op.group)
    return op.empty_outputs().copy_(ranks.gather(op.q).movedim(0, 2).flatten(2, 3))


def merge_shards(op: MergeShards) -> tuple[Tensor, Tensor]:
    ranks = Ranks.named(op.group)
    out, lse = op.empty_outputs()
    fields = op.out.flatten(0, 2), op.lse.reshape(-1, 1)
    packed = pack(*fields).unflatten(0, op.lse.shape)
    if op.own_heads:
        parts = ranks.transpose(packed.unflatten(2, (ranks.size, op.heads)).movedim(2, 0))
    else:
        parts = ranks.gather(packed)
    outs, lses = unpack(parts.flatten(0, 3), *fields)
    merged, total = merge_ranks(outs.view(ranks.size, *out.shape), lses.view(ranks.size, *lse.shape))
    return out.copy_(merged if op.sinks is None else apply_sinks(merged, total, op.sinks)), lse.copy_(total)


def reduce_if_needed(op: ReduceIfNeeded) -> Tensor:
    ranks, out = Ranks.named(op.group), op.empty_outputs()
    batch = Workload(op.routed.shape[0], op.top_k, partial_shared=op.shared is not None)
    if choose_method(batch, ranks) == ALL_TO_ALL:
        return out.copy_(op.routed) if op.shared is None else ranks.sum_(out.copy_(op.shared)).add_(op.routed)
    out.copy_(op.routed)
    return ranks.sum_(out if op.shared is None else out.add_(op.shared))


EXECUTORS[GatherShards] = Executor(GatherShards, gather_shards)
EXECUTORS[GatherHeads] = Executor(GatherHeads, gather_heads)
EXECUTORS[MergeShards] = Executor(MergeShards, merge_shards)
EXECUTORS[ReduceIfNeeded] = Executor(ReduceIfNeeded, reduce_if_needed)

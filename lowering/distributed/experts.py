"""The two ways in which `moe` brings tokens and experts together. Each returns a fully reduced result."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...ir.moe import ALL_GATHER, Moe
from .collectives import Ranks, is_capturing, pack, unpack
from .policy import Workload, choose_method

# Runs an op that has no group: the reference, or the kernels.
Local = Callable[[Moe], Tensor]
# Tokens' hidden rows, expert ids and expert weights.
Routed = tuple[Tensor, Tensor, Tensor]


def run_across_ranks(op: Moe, local: Local) -> Tensor:
    ranks, (tokens, top_k) = Ranks.named(op.group), op.expert_ids.shape
    share = -(-tokens // ranks.size)
    if op.split_tokens:
        share = op.padded_tokens or _most_tokens(op, ranks)
    if not share:
        return op.empty_outputs()
    method = op.method if op.sharding == "experts" else ALL_GATHER
    if method == "auto":
        partial_shared = op.shared_partial and op.shared_weights is not None
        batch = Workload(share * ranks.size if op.split_tokens else tokens, top_k, op.split_tokens, partial_shared)
        method = choose_method(batch, ranks)
    return (_by_all_gather if method == ALL_GATHER else _by_all_to_all)(_Experts(op, ranks, local), share)


def _most_tokens(op: Moe, ranks: Ranks) -> int:
    if is_capturing():
        raise RuntimeError("moe: a CUDA graph cannot compare the ranks' counts of tokens; give padded_tokens")
    return int(ranks.gather(torch.tensor([op.hidden.shape[0]], device=op.device)).max())


def on_one_rank(op: Moe) -> Moe:
    return dataclasses.replace(op, group="", shared_partial=False, split_tokens=False, method="auto")


@dataclasses.dataclass(frozen=True)
class _Experts:
    """This rank's part of the layer."""

    op: Moe
    ranks: Ranks
    local: Local

    def run(self, hidden: Tensor, ids: Tensor, weights: Tensor, shared: bool = False) -> Tensor:
        op = on_one_rank(self.op)
        if op.sharding == "experts":
            ids = ids - self.ranks.rank * op.gate_weight.shape[0]
        elif op.sharding == "replicated":
            ids = ids.where(ids % self.ranks.size == self.ranks.rank, -1)
        if not shared:
            op = dataclasses.replace(op, shared_gate_weight=None, shared_up_weight=None, shared_down_weight=None)
        return self.local(dataclasses.replace(op, hidden=hidden, expert_ids=ids, expert_weights=weights))

    def add_shared_(self, out: Tensor, tokens: slice = slice(None)) -> Tensor:
        op = self.op
        if op.shared_weights is None:
            return out
        nobody = torch.full_like(op.expert_ids[tokens, :1], -1)
        return out.add_(self.run(op.hidden[tokens], nobody, op.expert_weights[tokens, :1], shared=True))


def _by_all_gather(experts: _Experts, share: int) -> Tensor:
    """Every rank runs its experts on every token, and an all-reduce adds the results."""
    op, ranks = experts.op, experts.ranks
    if not op.split_tokens:
        # Shared experts that every rank holds whole enter the sum once.
        shared = op.shared_partial or ranks.rank == 0
        return ranks.sum_(experts.run(op.hidden, op.expert_ids, op.expert_weights, shared))
    tokens = op.hidden.shape[0]
    fields = _padded((op.hidden, op.expert_ids, op.expert_weights), share)
    hidden, ids, weights = unpack(ranks.gather(pack(*fields)).flatten(0, 1), *fields)
    total = ranks.sum_(experts.run(hidden, ids, weights))
    return experts.add_shared_(total.narrow(0, ranks.rank * share, tokens).clone())


def _by_all_to_all(experts: _Experts, share: int) -> Tensor:
    """Each token is sent by one rank, once to each rank that holds any of its experts."""
    op, ranks = experts.op, experts.ranks
    mine = slice(None) if op.split_tokens else slice(ranks.rank * share, (ranks.rank + 1) * share)
    fields = op.hidden[mine], op.expert_ids[mine], op.expert_weights[mine]
    accumulator = torch.promote_types(op.hidden.dtype, torch.float32)
    total = torch.zeros(fields[0].shape, dtype=accumulator, device=op.device)
    if is_capturing():
        total += _send_to_all(experts, _padded(fields, share))[:, : total.shape[0]].sum(0, dtype=accumulator)
    else:
        # No token repeats within one rank's rows, so the order of the sum is fixed.
        for rows, results in _send_to_owners(experts, fields):
            total[rows] += results
    if op.shared_partial and op.shared_weights is not None:
        # Each finished row is on one rank only, so the shared experts' all-reduce can carry it.
        out = experts.add_shared_(op.empty_outputs().zero_())
        out[mine] += total
        return ranks.sum_(out)
    out = experts.add_shared_(total, mine).to(op.hidden.dtype)
    if op.split_tokens:
        return out
    return ranks.gather(pad(out, (0, 0, 0, share - out.shape[0]))).flatten(0, 1)[: op.hidden.shape[0]]


def _send_to_owners(experts: _Experts, fields: Routed) -> Iterator[tuple[Tensor, Tensor]]:
    """For each rank, the tokens that chose any of its experts, and its results. The host reads how many they are."""
    op, ranks = experts.op, experts.ranks
    owners = fields[1] // op.gate_weight.shape[0]
    wanted = (owners == torch.arange(ranks.size, device=op.device)[:, None, None]).any(2)
    counts = wanted.sum(1)
    sent, received = torch.stack([counts, ranks.transpose(counts)]).tolist()
    tokens = wanted.nonzero()[:, 1]
    hidden, ids, weights = unpack(ranks.exchange(pack(*fields)[tokens], sent, received), *fields)
    returned = ranks.exchange(experts.run(hidden, ids, weights), received, sent)
    return zip(tokens.split(sent), returned.split(sent), strict=True)


def _send_to_all(experts: _Experts, fields: Routed) -> Tensor:
    """Every rank's results `[ranks, tokens, size]`. No size depends on the routing, so a CUDA graph can hold this."""
    ranks = experts.ranks
    hidden, ids, weights = unpack(ranks.transpose(pack(*fields).expand(ranks.size, -1, -1)).flatten(0, 1), *fields)
    return ranks.transpose(experts.run(hidden, ids, weights).unflatten(0, (ranks.size, -1)))


def _padded(fields: Routed, tokens: int) -> Routed:
    hidden, ids, weights = fields
    padding = (0, 0, 0, tokens - hidden.shape[0])
    return pad(hidden, padding), pad(ids, padding, value=-1), pad(weights, padding)

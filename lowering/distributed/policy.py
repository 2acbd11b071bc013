"""Which communication method a batch of routed experts uses. The choice is made inside the ops, on every call."""

import weakref
from dataclasses import dataclass

import torch.distributed as dist

from ...ir.moe import ALL_GATHER, ALL_TO_ALL
from .collectives import Ranks, is_capturing

# Below this many tokens, the wait for the all-to-all's split sizes is taken to cost more than its bytes save.
LARGE_BATCH = 1024


@dataclass(frozen=True)
class Workload:
    """All that a policy may look at. Each field is the same on every rank."""

    tokens: int  # of all ranks together, with padding
    top_k: int
    split_tokens: bool = False  # each rank has its own tokens, rather than all of them
    partial_shared: bool = False  # the shared experts need an all-reduce under any method

    def rows_sent(self, method: str, ranks: int) -> float:
        """The hidden rows that one rank sends, if routing is uniform."""
        gather = self.tokens * (ranks - 1) / ranks
        if method == ALL_GATHER:
            return gather * (3 if self.split_tokens else 2)
        there_and_back = 2 * gather * (1 - (1 - 1 / ranks) ** self.top_k)
        return there_and_back + (0 if self.split_tokens else gather * (2 if self.partial_shared else 1))


@dataclass(frozen=True)
class Policy:
    """All-to-all from `all_to_all_from` tokens on or, by default, for a large batch for which it sends less."""

    all_to_all_from: int | None = None

    def __post_init__(self) -> None:
        if self.all_to_all_from is not None and (type(self.all_to_all_from) is not int or self.all_to_all_from < 0):
            raise ValueError(f"all_to_all_from is {self.all_to_all_from!r}; it must be None or a count of tokens")

    def method(self, batch: Workload, ranks: int) -> str:
        if self.all_to_all_from is not None:
            return ALL_TO_ALL if batch.tokens >= self.all_to_all_from else ALL_GATHER
        sends_less = batch.rows_sent(ALL_TO_ALL, ranks) < batch.rows_sent(ALL_GATHER, ranks)
        return ALL_TO_ALL if batch.tokens >= LARGE_BATCH and sends_less else ALL_GATHER


_policies: weakref.WeakKeyDictionary[dist.ProcessGroup, Policy] = weakref.WeakKeyDictionary()


def agree_on(policy: Policy, ranks: Ranks) -> None:
    """A collective. Unless every rank brings the same policy, all of them raise and keep the one they had."""
    proposals: list[Policy | None] = [None] * ranks.size
    dist.all_gather_object(proposals, policy, group=ranks.group)
    if len(set(proposals)) > 1:
        raise ValueError(f"the ranks must agree on one policy, but they gave {proposals}")
    _policies[ranks.group] = policy


def choose_method(batch: Workload, ranks: Ranks) -> str:
    # The all-to-all reads its split sizes on the host, which a CUDA graph cannot record.
    if ranks.size == 1 or is_capturing():
        return ALL_GATHER
    return _policies.get(ranks.group, Policy()).method(batch, ranks.size)

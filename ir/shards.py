"""A cache whose rows are dealt out among ranks: its address maps, and the ops through which attention spans it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .checks import FLOATS, INTEGERS, expect, expect_group
from .op import Op, arguments, define


@dataclass(frozen=True)
class Sharding:
    """`ranks` take turns at storing runs of `interleave` positions. A rank numbers its own rows from 0, in order."""

    ranks: int
    rank: int
    interleave: int = 1

    def __post_init__(self) -> None:
        if type(self.interleave) is not int or self.interleave < 1:
            raise ValueError(f"interleave is {self.interleave!r}; it must be a positive integer")
        if not 0 <= self.rank < self.ranks:
            raise ValueError(f"rank {self.rank} is not one of {self.ranks} ranks")

    @property
    def turn(self) -> int:
        """The positions after which it is this rank's turn again."""
        return self.interleave * self.ranks

    def owner(self, positions: Tensor) -> Tensor:
        return positions // self.interleave % self.ranks

    def row(self, positions: Tensor) -> Tensor:
        """Each position's row on its owner."""
        return positions // self.turn * self.interleave + positions % self.interleave

    def position(self, rows: Tensor) -> Tensor:
        return rows // self.interleave * self.turn + self.rank * self.interleave + rows % self.interleave

    def length(self, lengths: Tensor) -> Tensor:
        """How many of the first `lengths` positions this rank holds. It turns a bound on keys into a local one."""
        last_turn = (lengths % self.turn - self.rank * self.interleave).clamp(0, self.interleave)
        return lengths // self.turn * self.interleave + last_turn

    def select(self, indices: Tensor) -> Tensor:
        """Of a top-k's positions `[..., k]`, this rank's as rows, packed leftwards in order and padded with -1."""
        owned = (indices >= 0) & (self.owner(indices) == self.rank)
        places = (owned.cumsum(-1) - 1).where(owned, indices.shape[-1])
        packed = indices.new_full((*indices.shape[:-1], indices.shape[-1] + 1), -1)
        return packed.scatter(-1, places, self.row(indices))[..., :-1]


def merge_ranks(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merges partial attention along the first axis. A part whose log-sum-exp is infinite is empty, and is not read."""
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -torch.inf)
    total = lses.logsumexp(0)
    weights = (lses - total.masked_fill(total == -torch.inf, 0)).exp()
    # Beside a huge bias, `total` rounds to the largest part, and the weights then add up to more than 1.
    weights = weights / weights.sum(0).clamp_min(torch.finfo(weights.dtype).tiny)
    return (outs.masked_fill(empty[..., None], 0) * weights[..., None]).sum(0), total


@arguments
class _AcrossRanks(Op):
    group: str

    @property
    def rank_count(self) -> int:
        return expect_group(self.group).size()


@define
class GatherShards(_AcrossRanks):
    """All-gathers each rank's `latent` and `rope` rows `[sequences, rows, ...]` and puts them in position order.

    With `shift` `[sequences]`, the results have `width` keys: position `p` is key `p + shift`. Other keys are 0,
    and attention must hide them.
    `own_heads` warns a pass that the ranks go on to attend with different heads.
    """

    name = "gather_shards"
    returns = "(Tensor, Tensor)"

    latent: Tensor
    rope: Tensor
    interleave: int
    shift: Tensor | None = None
    width: int = 0
    own_heads: bool = True

    @property
    def keys(self) -> Any:
        return self.latent.shape[1] * self.rank_count if self.shift is None else self.width

    def check(self) -> None:
        if self.latent.ndim < 3 or self.rope.ndim < 3:
            raise ValueError("latent and rope must be [sequences, rows, ...]")
        expect("rope", self.rope, (*self.latent.shape[:2], *self.rope.shape[2:]), [self.rope.dtype])
        expect("shift", self.shift, self.latent.shape[:1], INTEGERS)
        rows = self.latent.shape[1]
        if isinstance(rows + self.interleave, int) and (self.interleave < 1 or rows % self.interleave):
            raise ValueError(f"{rows} rows are not a whole number of runs of interleave={self.interleave}")

    def empty_outputs(self) -> tuple[Tensor, ...]:
        return tuple(
            field.new_empty((field.shape[0], self.keys, *field.shape[2:])) for field in (self.latent, self.rope)
        )


@define
class GatherHeads(_AcrossRanks):
    """Every rank's queries `[batch, queries, heads, width]`, side by side along the heads."""

    name = "gather_heads"
    returns = "Tensor"

    q: Tensor

    def check(self) -> None:
        expect("q", self.q, ("batch", "queries", "heads", "width"), FLOATS)

    def empty_outputs(self) -> Tensor:
        batch, queries, heads, width = self.q.shape
        return self.q.new_empty((batch, queries, heads * self.rank_count, width))


@define
class MergeShards(_AcrossRanks):
    """Merges the ranks' attention over their own rows by log-sum-exp, in rank order, and then applies `sinks`.

    With `own_heads`, rank r gets the r-th run of heads, which undoes `gather_heads`.
    """

    name = "merge_shards"
    returns = "(Tensor, Tensor)"

    out: Tensor
    lse: Tensor
    sinks: Tensor | None = None
    own_heads: bool = False

    @property
    def heads(self) -> Any:
        return self.out.shape[2] // (self.rank_count if self.own_heads else 1)

    def check(self) -> None:
        expect("out", self.out, ("batch", "queries", "heads", "width"), FLOATS)
        expect("lse", self.lse, self.out.shape[:3], FLOATS)
        if self.own_heads and isinstance(self.out.shape[2], int) and self.out.shape[2] % self.rank_count:
            raise ValueError(f"{self.out.shape[2]} heads do not divide among {self.rank_count} ranks")
        expect("sinks", self.sinks, (self.heads,), FLOATS)

    def empty_outputs(self) -> tuple[Tensor, Tensor]:
        rows = *self.out.shape[:2], self.heads
        return self.out.new_empty((*rows, self.out.shape[3])), self.lse.new_empty(rows)

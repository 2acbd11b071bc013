"""Splits a ragged batch's tokens among ranks, each of which then attends with all heads for its own tokens."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from ...lowering.distributed.collectives import Ranks
from ..batch import Batch
from .mesh import expect_divisible, ranks_of


@dataclass(frozen=True, eq=False)
class TokenPlan:
    """One rank's view of a split. It is address arithmetic alone.

    tokens     `[ranks, width]`: each rank's tokens, as rows of the whole batch, padded with -1.
    decodes    The decode boundary: how many leading tokens every rank has.
    batch      This rank's tokens as a batch of their own, for the builders. Each chunk is a request.
    requests   For each request of `batch`, the request of the whole batch that it is part of.
    """

    rank: int
    tokens: Tensor
    total: int
    decodes: int
    batch: Batch
    requests: Tensor

    @classmethod
    def head_and_tail(cls, batch: Batch, ranks: int, rank: int, decodes: int = 0) -> "TokenPlan":
        """Cuts each prefill into `2 * ranks` chunks, and pairs early ones with late ones to balance causal work.

        The first `decodes` requests are not cut: every rank gets them. This reads the query counts on the host.
        """
        _expect_ragged(batch)
        starts = batch.query_start_loc.tolist()
        if not 0 <= decodes < len(starts):
            raise ValueError(f"decodes is {decodes}, but the batch has {len(starts) - 1} requests")
        chunks = [_chunks(starts, decodes, ranks, holder) for holder in range(ranks)]
        rows = [torch.cat([torch.arange(0), *(torch.arange(a, b) for _, a, b in held)]) for held in chunks]
        width, device = max(map(len, rows)), batch.seq_lens.device
        tokens = torch.stack([pad(row, (0, width - len(row)), value=-1) for row in rows]).to(device)
        requests, first, last = torch.tensor(chunks[rank], dtype=torch.int64, device=device).view(-1, 3).T
        local = _part_of(batch, requests, first, last, tokens[rank])
        return cls(rank, tokens, batch.positions.shape[0], starts[decodes], local, requests)

    @classmethod
    def contiguous(cls, batch: Batch, ranks: int, rank: int) -> "TokenPlan":
        """Gives each rank an equal run of the flat tokens. Sparse attention costs the same for every token."""
        _expect_ragged(batch)
        total, device = batch.positions.shape[0], batch.seq_lens.device
        width = -(-total // ranks)
        tokens = torch.arange(ranks * width, device=device).view(ranks, width)
        tokens = tokens.where(tokens < batch.query_start_loc[-1], -1)
        edges = batch.query_start_loc.clamp(rank * width, (rank + 1) * width)
        requests = torch.arange(batch.seq_lens.shape[0], device=device)
        return cls(rank, tokens, total, 0, _part_of(batch, requests, edges[:-1], edges[1:], tokens[rank]), requests)

    def take(self, rows: Tensor) -> Tensor:
        """This rank's part of `rows` `[tokens, ...]`. Padding is 0."""
        return _pick(self.expect_whole(rows), self.tokens[self.rank], 0)

    def ordered_slots(self, slots: Tensor) -> Tensor:
        """The whole batch's slot mapping, for all ranks' tokens in rank order. Only rank 0's decodes keep a slot."""
        ordered = _pick(self.expect_whole(slots), self.tokens, -1)
        ordered[1:, : self.decodes] = -1
        return ordered.flatten()

    def written_slots(self, slots: Tensor) -> Tensor:
        """The same without the other ranks' decodes: the slots of what `TokenSplit.gather` returns."""
        return _pick(self.expect_whole(slots), self._written_tokens(), -1)

    def restoring_order(self) -> Tensor:
        """Where each token of the whole batch is among all ranks' tokens in rank order; -1 for padding."""
        flat = self.ordered_slots(torch.arange(self.total, device=self.tokens.device))
        places = flat.new_full((self.total + 1,), -1)
        places[flat] = torch.arange(flat.shape[0], device=flat.device)
        return places[:-1]

    def _written_tokens(self) -> Tensor:
        return torch.cat([self.tokens[0, : self.decodes], self.tokens[:, self.decodes :].flatten()])

    def expect_whole(self, rows: Tensor) -> Tensor:
        if rows.shape[:1] != (self.total,):
            raise ValueError(f"the tensor has shape {list(rows.shape)}, but the whole batch has {self.total} tokens")
        return rows


@dataclass(frozen=True, eq=False)
class TokenSplit:
    """A plan together with the collectives that carry it out. Every rank makes it from the same whole batch."""

    plan: TokenPlan
    ranks: Ranks

    @classmethod
    def for_prefill(cls, mesh: DeviceMesh, batch: Batch, decodes: int = 0) -> "TokenSplit":
        """Prefill context parallelism."""
        ranks = ranks_of(mesh)
        return cls(TokenPlan.head_and_tail(batch, ranks.size, ranks.rank, decodes), ranks)

    @classmethod
    def for_sparse_attention(cls, mesh: DeviceMesh, batch: Batch) -> "TokenSplit":
        """The split of sparse attention's tokens over tensor-parallel ranks."""
        ranks = ranks_of(mesh)
        return cls(TokenPlan.contiguous(batch, ranks.size, ranks.rank), ranks)

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's new keys `[width, ...]`, in the order of `plan.written_slots`. Decodes are not sent."""
        decodes = self.plan.decodes
        return torch.cat([self._local(rows)[:decodes], self.ranks.gather(rows[decodes:]).flatten(0, 1)])

    def restore(self, rows: Tensor) -> Tensor:
        """Every rank's results `[width, ...]` as those of the whole batch. Padding is 0."""
        return _pick(self.ranks.gather(self._local(rows)).flatten(0, 1), self.plan.restoring_order(), 0)

    def heads_to_tokens(self, rows: Tensor) -> Tensor:
        """From all tokens with this rank's heads, `[tokens, heads, ...]`, to its tokens with every rank's heads."""
        parts = _pick(self.plan.expect_whole(rows), self.plan.tokens, 0)
        return self.ranks.transpose(parts).movedim(0, 1).flatten(1, 2)

    def tokens_to_heads(self, rows: Tensor) -> Tensor:
        """The inverse of `heads_to_tokens`."""
        expect_divisible(self._local(rows).shape[1], "heads", self.ranks.size)
        parts = self.ranks.transpose(rows.unflatten(1, (self.ranks.size, -1)).movedim(1, 0))
        return _pick(parts.flatten(0, 1), self.plan.restoring_order(), 0)

    def _local(self, rows: Tensor) -> Tensor:
        if rows.shape[:1] != self.plan.tokens.shape[1:]:
            raise ValueError(
                f"the tensor has shape {list(rows.shape)}; each rank has {self.plan.tokens.shape[1]} tokens"
            )
        return rows


def _expect_ragged(batch: Batch) -> None:
    batch.check()
    if not batch.is_ragged:
        raise ValueError("only a ragged batch can be split by token; make it with Batch.ragged")


def _chunks(starts: list[int], decodes: int, ranks: int, rank: int) -> list[tuple[int, int, int]]:
    """The request, first token and end of each of a rank's chunks."""
    chunks = [(request, starts[request], starts[request + 1]) for request in range(decodes)]
    for request in range(decodes, len(starts) - 1):
        first, last = starts[request : request + 2]
        size = -(-(last - first) // (2 * ranks))
        for number in (rank, 2 * ranks - 1 - rank):
            chunks.append((request, min(first + number * size, last), min(first + (number + 1) * size, last)))
    return chunks


def _part_of(batch: Batch, requests: Tensor, first: Tensor, last: Tensor, tokens: Tensor) -> Batch:
    """The tokens from `first` to `last` of each of `requests`, whose keys end where those tokens do."""
    later = batch.query_start_loc[requests + 1] - last
    return dataclasses.replace(
        batch,
        query_start_loc=pad((last - first).cumsum(0, dtype=torch.int32), (1, 0)),
        seq_lens=(batch.seq_lens[requests] - later).where(last > first, 0),
        positions=_pick(batch.positions, tokens, 0),
        block_table=batch.block_table[requests],
        overflowed=None if batch.overflowed is None else batch.overflowed[requests],
    )


def _pick(rows: Tensor, index: Tensor, padding: int) -> Tensor:
    """`rows[index]`, and `padding` where the index is -1."""
    return torch.cat([rows, rows.new_full((1, *rows.shape[1:]), padding)])[index]

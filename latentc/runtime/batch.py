"""The description of one step that all cache groups have in common."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ir.checks import INTEGERS, expect, expect_within


# Not frozen: Dynamo would then list its fields again, slowly, before every compiled step.
@dataclass(eq=False)
class Batch:
    """Which tokens a step runs, and where their requests' blocks are. It holds no group's addresses.

    query_start_loc   `[sequences + 1]`: cumulative counts of the real queries.
    seq_lens          `[sequences]`, this step's tokens included. A padded row has no queries and length 0.
    positions         `[tokens]` for a ragged batch, or `[sequences, width]` for one whose rows are padded on the right.
                      Its size, padding included, is the size of everything that builders derive for tokens.
    block_table       `[sequences, blocks]`. Each block covers `block_size` positions.
    overflowed        `[sequences]`: requests that drafted past their maximum length, and so write nothing.
    """

    query_start_loc: Tensor
    seq_lens: Tensor
    positions: Tensor
    block_table: Tensor
    block_size: int
    overflowed: Tensor | None = None

    @classmethod
    def ragged(cls, query_lens: Tensor, seq_lens: Tensor, block_table: Tensor, block_size: int, tokens: int) -> "Batch":
        """Requests' tokens one after another, padded at the end to `tokens`."""
        starts = _cumulative(query_lens, seq_lens)
        token = torch.arange(tokens, device=seq_lens.device)
        # The padding is one more sequence.
        first = torch.nn.functional.pad(seq_lens - starts[1:], (0, 1))
        positions = (first[_sequence_of(starts, tokens)] + token).where(token < starts[-1], 0)
        return cls(starts, seq_lens, positions, block_table, block_size)

    @classmethod
    def padded(cls, query_lens: Tensor, seq_lens: Tensor, block_table: Tensor, block_size: int, width: int) -> "Batch":
        """One row of `width` tokens a request, the real ones first."""
        starts = _cumulative(query_lens, seq_lens)
        token = torch.arange(width, device=seq_lens.device)
        positions = ((seq_lens - query_lens)[:, None] + token).where(token < query_lens[:, None], 0)
        return cls(starts, seq_lens, positions, block_table, block_size)

    @property
    def is_ragged(self) -> bool:
        return self.positions.ndim == 1

    @property
    def query_lens(self) -> Tensor:
        return self.query_start_loc[1:] - self.query_start_loc[:-1]

    @property
    def capacity(self) -> int:
        """The most positions that the table can address."""
        return self.block_table.shape[1] * self.block_size

    def token_sequences(self) -> Tensor:
        """Each token's row of the table, shaped like `positions`. Padding gets some valid row."""
        sequences = self.seq_lens.shape[0]
        if self.is_ragged:
            return _sequence_of(self.query_start_loc, self.positions.shape[0]).clamp_max(sequences - 1)
        return torch.arange(sequences, device=self.positions.device)[:, None].expand_as(self.positions)

    def real_tokens(self) -> Tensor:
        """False for padding, shaped like `positions`."""
        token = torch.arange(self.positions.shape[-1], device=self.positions.device)
        return token < (self.query_start_loc[-1] if self.is_ragged else self.query_lens[:, None])

    def written_tokens(self) -> Tensor:
        """The tokens that get a slot, shaped like `positions`."""
        written = self.real_tokens() & (self.positions >= 0) & (self.positions < self.capacity)
        return written if self.overflowed is None else written & ~self.overflowed[self.token_sequences()]

    def check(self, checked: bool = False) -> None:
        """Checks shapes, dtypes and devices; and values on the CPU or, at the cost of a synchronisation, if asked."""
        expect("seq_lens", self.seq_lens, ("sequences",), INTEGERS)
        sequences = self.seq_lens.shape[0]
        expect("query_start_loc", self.query_start_loc, (sequences + 1,), INTEGERS)
        expect("positions", self.positions, ("tokens",) if self.is_ragged else (sequences, "width"), INTEGERS)
        expect("block_table", self.block_table, (sequences, "blocks"), INTEGERS)
        expect("overflowed", self.overflowed, (sequences,), [torch.bool])
        if self.block_size < 1:
            raise ValueError(f"block_size is {self.block_size}; it must be positive")
        if self.positions.numel() and not self.block_table.numel():
            raise ValueError("block_table is empty; a batch with tokens needs a row and a column, if only of padding")
        device = self.seq_lens.device
        for name, tensor in vars(self).items():
            if isinstance(tensor, Tensor) and tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device}, but seq_lens is on {device}")
        if checked or device.type == "cpu":
            self._check_values()

    def _check_values(self) -> None:
        if int(self.query_start_loc[0]) or (self.query_lens < 0).any():
            raise ValueError("query_start_loc must start at 0 and never fall")
        queries = self.query_start_loc if self.is_ragged else self.query_lens
        if queries.numel() and int(queries.max()) > self.positions.shape[-1]:
            raise ValueError(
                f"query_start_loc counts {int(queries.max())} tokens where positions has {self.positions.shape[-1]}"
            )
        if self.seq_lens.numel() and int(self.seq_lens.max()) > self.capacity:
            raise ValueError(f"seq_lens holds {int(self.seq_lens.max())}, but block_table covers only {self.capacity}")
        if (self.seq_lens < self.query_lens).any():
            raise ValueError("seq_lens must include this step's tokens, but a request has more queries than that")
        real = self.real_tokens()
        if ((self.positions < 0) | (self.positions >= self.seq_lens[self.token_sequences()]))[real].any():
            raise ValueError("positions holds a position outside its request's seq_lens")
        firsts = torch.arange(0, self.capacity, self.block_size, device=self.seq_lens.device)
        expect_within("block_table", self.block_table[firsts < self.seq_lens[:, None]], 0, 2**31 - 1)


def _cumulative(query_lens: Tensor, seq_lens: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        expect("seq_lens", seq_lens, ("sequences",), INTEGERS)
        expect("query_lens", query_lens, seq_lens.shape, INTEGERS)
        if query_lens.device != seq_lens.device:
            raise ValueError(f"query_lens is on {query_lens.device}, but seq_lens is on {seq_lens.device}")
    return torch.nn.functional.pad(query_lens.cumsum(0, dtype=torch.int32), (1, 0))


def _sequence_of(query_start_loc: Tensor, tokens: int) -> Tensor:
    token = torch.arange(tokens, dtype=query_start_loc.dtype, device=query_start_loc.device)
    return torch.searchsorted(query_start_loc[1:].contiguous(), token, right=True)

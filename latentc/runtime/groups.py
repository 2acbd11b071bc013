"""The pools of one cache group, with a scatter and a gather in plain PyTorch that the paging passes lower."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir import KvUpdate, formats
from ..ir.encoding import DecodePages, EncodeRows
from ..ir.unused_rows import ZeroUnused
from .addresses import slots_of, write_runs
from .builders import Builder, Metadata

# Below this many rows a run, one scatter is quicker than a copy for each run.
_WORTHWHILE_RUN = 16


class CacheGroup:
    """Layers whose caches have one layout and one set of addresses.

    A token has one or two fields, such as a latent and its rope part. `fields` gives their shapes.
    """

    # For a caller that latentc always compiles. The passes would make the same op of the scatter, which takes time.
    writes_by_op = False

    def __init__(
        self,
        builder: Builder,
        layers: Iterable[int],
        fields: Sequence[tuple[int, ...]],
        dtype: torch.dtype,
        cache_format: str = formats.PLAIN,
        one_buffer: bool = False,
    ) -> None:
        self.builder, self.layers, self.fields = builder, tuple(layers), tuple(fields)
        self.dtype, self.cache_format, self.one_buffer = dtype, cache_format, one_buffer
        self.widths = [field[-1] for field in fields]  # as stored
        if cache_format != formats.PLAIN:
            if len(fields[0]) != 1 or self.widths[0] % 4 or any(width % 2 for width in self.widths[1:]):
                raise ValueError(f"{cache_format} cannot store rows of shapes {list(fields)}")
            self.widths = [formats.latent_bytes(cache_format, self.widths[0]), *(2 * w for w in self.widths[1:])]
        self.pools: dict[int, list[Tensor]] = {}
        self._pages_per_block = 0

    def allocate(self, blocks: int, block_size: int, device: torch.device) -> None:
        self._pages_per_block = self.builder.pages_per_block(block_size)
        leading = blocks * self._pages_per_block, self.builder.page_size, *self.fields[0][:-1]
        dtype = self.dtype if self.cache_format == formats.PLAIN else torch.uint8
        widths = [sum(self.widths)] if self.one_buffer else self.widths
        self.pools = {
            layer: [torch.zeros(*leading, width, dtype=dtype, device=device) for width in widths]
            for layer in self.layers
        }

    def resize(self, blocks: int) -> None:
        """Pool by pool, so that little more than the new size is held at once. Each layer keeps its list."""
        pages = blocks * self._pages_per_block
        for pools in self.pools.values():
            for place, pool in enumerate(pools):
                resized = pool.new_zeros(pages, *pool.shape[1:])
                resized[: len(pool)] = pool[:pages]
                pools[place] = resized

    def buffers(self) -> list[Tensor]:
        return [pool for pools in self.pools.values() for pool in pools]

    def caches(self, layer: int) -> list[Tensor]:
        """One `[pages, page size, ...]` tensor for each field, as the ops take them."""
        pools = self.pools[layer]
        if len(pools) == len(self.fields):
            return pools
        return [pools[0][..., : self.widths[0]], pools[0][..., self.widths[0] :]]

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        for pool in self.buffers():
            blocks = pool.unflatten(0, (-1, self._pages_per_block))
            blocks[targets] = blocks[sources]

    def write(self, layer: int, slots: Tensor, rows: Sequence[Tensor]) -> None:
        """Stores each field's `rows` `[sequences, width, ...]` at `slots` `[sequences, width]`; -1 skips a row."""
        targets = self.caches(layer)
        if self.writes_by_op:
            rope_cache, rope = (targets[1], rows[1]) if len(rows) > 1 else (None, None)
            KvUpdate.overload(targets[0], rope_cache, rows[0], rope, slots, self.cache_format, allow_repeats=True)
            return
        if self.cache_format != formats.PLAIN:
            targets = [*formats.values_and_scales(targets[0], self.cache_format, self.fields[0][0]), *targets[1:]]
            rope = rows[1] if len(rows) > 1 else None
            rows = EncodeRows.overload(rows[0], rope, self.cache_format)[: len(targets)]
        page_size = self.builder.page_size
        if not torch.compiler.is_compiling() and _copy_runs(targets, rows, slots, page_size):
            return
        # A skipped row puts back what slot 0 holds, which needs no synchronisation. No request owns that slot.
        live, slots = slots >= 0, slots.clamp_min(0)
        where = slots // page_size, slots % page_size
        for target, new in zip(targets, rows, strict=True):
            target[where] = torch.where(_along_rows(live, new), new.to(target.dtype), target[where])

    def key_slots(self, metadata: Metadata, shift: Tensor, width: int) -> Tensor:
        """The slots `[sequences, width]` of a view in which each sequence starts at its `shift`; -1 outside it."""
        positions = torch.arange(width, dtype=torch.int32, device=shift.device) - shift[:, None]
        sequences = torch.arange(shift.shape[0], device=shift.device)[:, None]
        stored = (positions >= 0) & (positions < metadata.seq_lens[:, None])
        return slots_of(metadata.block_table, self.builder.page_size, sequences, positions, stored)

    def gather(self, layer: int, metadata: Metadata, key_slots: Tensor | None = None) -> list[Tensor]:
        """Each field as `[sequences, keys, ...]`: from position 0 on or, with `key_slots`, the rows that they name."""
        caches, table = self.caches(layer), metadata.block_table
        if key_slots is not None:
            caches, table = [cache.flatten(0, 1)[:, None] for cache in caches], key_slots.clamp_min(0)
        caches = [caches[0], *(formats.typed_rope(cache, self.cache_format) for cache in caches[1:])]
        pages = [cache.index_select(0, table.flatten()) for cache in caches]
        if self.cache_format != formats.PLAIN:
            pages[0] = DecodePages.overload(pages[0], self.fields[0][0], self.cache_format)
        fields = [field.unflatten(0, table.shape).flatten(1, 2).to(self.dtype) for field in pages]
        # Kernels never read a hidden row. Other attention multiplies it by 0, and it may hold another request's NaN.
        keys = torch.arange(fields[0].shape[1], device=table.device)
        unused = keys >= metadata.seq_lens[:, None] if key_slots is None else key_slots < 0
        if torch.compiler.is_compiling():
            return [ZeroUnused.overload(field, unused) for field in fields]
        return [field.masked_fill_(_along_rows(unused, field), 0) for field in fields]


def _along_rows(flags: Tensor, rows: Tensor) -> Tensor:
    index: Any = (..., *[None] * (rows.ndim - flags.ndim))
    return flags[index]


def _copy_runs(targets: Sequence[Tensor], rows: Sequence[Tensor], slots: Tensor, page_size: int) -> bool:
    """Writes long runs of consecutive slots as slices, where the host can see them without waiting for a device."""
    if slots.device.type != "cpu" or min(slots.shape[-1], page_size) < _WORTHWHILE_RUN:
        return False
    runs = [run for run in torch.stack(write_runs(slots, page_size), 1).tolist() if run[0]]
    if len(runs) * _WORTHWHILE_RUN > slots.numel():
        return False
    for target, new in zip(targets, rows, strict=True):
        new = new.flatten(0, 1)
        for length, row, slot in runs:
            page, offset = divmod(slot, page_size)
            target[page, offset : offset + length] = new[row : row + length]
    return True

"""The cache write, and the op that turns positions in a contiguous cache into its slots."""

import torch
from torch import Tensor

from . import formats
from .checks import FLOATS, INTEGERS, expect, expect_together, expect_within
from .formula import check_formula, check_operands, evaluate_formula, formula_inputs
from .op import Op, define


@define
class KvUpdate(Op):
    """Writes row `i` to slot `slot_mapping[i]`; -1 skips the row. `slot_mapping` is `[tokens]` or `[batch, tokens]`.

    An indexer's keys are a `latent` without `rope`. Keys and values stored per head take the two places.
    With `allow_repeats`, rows may share a slot, as in `index_put_`, and which of them stays is not defined.
    With a formula, what is stored is computed from the row and from `operands`, which broadcast over the tokens.
    Everything is read before anything is written, so the rows may be views of the caches.
    """

    name = counted_as = "kv_update"
    returns = "()"
    mutates = ("latent_cache", "rope_cache")

    latent_cache: Tensor
    rope_cache: Tensor | None
    latent: Tensor
    rope: Tensor | None
    slot_mapping: Tensor
    cache_format: str = formats.PLAIN
    allow_repeats: bool = False
    latent_formula: str = ""
    rope_formula: str = ""
    operands: list[Tensor] | None = None

    def formula_inputs(self, rows: Tensor) -> dict[str, Tensor]:
        return formula_inputs(rows, self.operands)

    def check(self) -> None:
        tokens = self.slot_mapping.shape
        expect("slot_mapping", self.slot_mapping, ("batch", "tokens") if len(tokens) > 1 else ("tokens",), INTEGERS)
        row = ("heads", "width") if self.latent_cache.ndim == 4 else ("width",)
        expect("latent", self.latent, (*tokens, *row), FLOATS)
        formats.check_cache("latent_cache", self.latent_cache, self.cache_format, self.latent.shape[len(tokens) :])
        expect_together(rope=self.rope, rope_cache=self.rope_cache)
        if self.rope is not None and self.rope_cache is not None:
            expect("rope", self.rope, (*self.latent.shape[:-1], "width"), FLOATS)
            rope_row = self.rope.shape[len(tokens) :]
            formats.check_rope_cache(self.rope_cache, self.latent_cache, self.cache_format, rope_row)
        self._check_formulas()

    def _check_formulas(self) -> None:
        check_operands(self.operands, self.slot_mapping.shape, self.device)
        for name, rows in (("latent_formula", self.latent), ("rope_formula", self.rope)):
            if getattr(self, name):
                if rows is None or self.latent_cache.ndim == 4:
                    raise ValueError(f"{name} needs rows that all heads share")
                check_formula(name, getattr(self, name), self.formula_inputs(rows))

    def check_values(self) -> None:
        pages, page_size = self.latent_cache.shape[:2]
        expect_within("slot_mapping", self.slot_mapping, -1, pages * page_size - 1)
        if not self.allow_repeats:
            slots, counts = self.slot_mapping[self.slot_mapping >= 0].unique(return_counts=True)
            if (counts > 1).any():
                raise ValueError(f"slot_mapping holds slot {int(slots[counts > 1][0])} more than once")

    def reference(self) -> None:
        pages, page_size = self.latent_cache.shape[:2]
        live = (self.slot_mapping >= 0) & (self.slot_mapping < pages * page_size)
        slots = self.slot_mapping[live].long()
        if not slots.numel():
            return
        where = slots // page_size, slots % page_size
        latent = self._stored(self.latent, self.latent_formula)[live]
        if self.rope is not None and self.rope_cache is not None and self.rope.shape[-1]:
            rope_cache = formats.typed_rope(self.rope_cache, self.cache_format)
            formats.write_rows(rope_cache, formats.PLAIN, where, self._stored(self.rope, self.rope_formula)[live])
        formats.write_rows(self.latent_cache, self.cache_format, where, latent)

    def _stored(self, rows: Tensor, formula: str) -> Tensor:
        return evaluate_formula(formula, self.formula_inputs(rows)) if formula else rows


@define
class CacheSlots(Op):
    """Slot mappings `[layers, batch, tokens]` for contiguous caches of `capacity` rows a sequence.

    Layer `i` writes at `positions + offsets[i]`; without offsets there is one layer. A position outside the
    cache is an error, as in eager mode: its slot would belong to another sequence. `wrap` counts negative
    positions from the end. `group` says whose addresses these are.
    """

    name = "cache_slots"
    returns = "Tensor"

    positions: Tensor
    offsets: list[Tensor]
    capacity: int
    wrap: bool = False
    group: str = "attention"

    def check(self) -> None:
        expect("positions", self.positions, ("batch", "tokens"), INTEGERS)
        for offset in self.offsets:
            expect("offsets", offset, (), INTEGERS)

    def check_values(self) -> None:
        positions = self._layer_positions()
        outside = positions[(positions < 0) | (positions >= self.capacity)]
        if outside.numel():
            raise ValueError(f"position {int(outside[0])} is out of bounds for a cache of {self.capacity} tokens")

    def empty_outputs(self) -> Tensor:
        return self.positions.new_empty((max(len(self.offsets), 1), *self.positions.shape), dtype=torch.int64)

    def reference(self) -> Tensor:
        self.check_values()
        sequences = torch.arange(self.positions.shape[0], device=self.device)
        return self.empty_outputs().copy_(self._layer_positions() + self.capacity * sequences[:, None])

    def _layer_positions(self) -> Tensor:
        positions = self.positions.long()[None]
        if self.offsets:
            positions = positions + torch.stack(self.offsets)[:, None, None]
        return positions.where(positions >= 0, positions + self.capacity) if self.wrap else positions

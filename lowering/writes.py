"""Lowers `kv_update` and `cache_slots`."""

import torch
from torch import Tensor

from ..ir.formula import operand_name
from ..ir.kv_update import CacheSlots, KvUpdate
from ..kernels.launchers import Launcher, needs_wide_offsets, strided
from ..kernels.specs import SlotsSpec, WriteSpec
from . import operands, schedules
from .formulas import formula_lines
from .schedules import ceil_div


def lower_kv_update(op: KvUpdate, launcher: Launcher) -> None:
    def batched(tensor: Tensor) -> Tensor:
        return tensor[None] if op.slot_mapping.ndim == 1 else tensor

    cache, slots = op.latent_cache, batched(op.slot_mapping)
    rope_cache = operands.typed_rope(op.rope_cache, op.cache_format)
    axes = "bthc" if cache.ndim == 4 else "btc"
    arguments = {
        **operands.cache_arguments("content", cache),
        **operands.cache_arguments("rope", rope_cache),
        **strided("new_content", batched(op.latent), axes),
        **strided("new_rope", None if rope_cache is None or op.rope is None else batched(op.rope), axes),
        **strided("slots", slots, "bt"),
        "rows": slots.numel(),
        "tokens": slots.shape[1],
        "pages": cache.shape[0],
        "page_size": cache.shape[1],
    }
    for number, operand in enumerate(op.operands or ()):
        arguments |= strided(operand_name(number), batched(operand), "btc")
    wide = needs_wide_offsets(arguments)

    def lines(formula: str, field: str, rows: Tensor | None) -> tuple[str, ...]:
        return formula_lines(formula, field, rows.shape[-1], wide) if formula and rows is not None else ()

    spec = WriteSpec(
        schedule=schedules.WRITE,
        wide=wide,
        content_lines=lines(op.latent_formula, "content", op.latent),
        rope_lines=lines(op.rope_formula, "rope", op.rope),
        content=operands.field_of(cache, op.latent.shape[-1], op.cache_format),
        rope=None if rope_cache is None else operands.field_of(rope_cache, rope_cache.shape[-1]),
    )
    if cache.numel():
        heads = cache.shape[2] if cache.ndim == 4 else 1
        launcher.launch(spec, (ceil_div(slots.numel(), spec.schedule.rows), heads), arguments)


def lower_cache_slots(op: CacheSlots, launcher: Launcher) -> Tensor:
    slots = op.empty_outputs()
    offsets = torch.stack(op.offsets) if len(op.offsets) > 1 else next(iter(op.offsets), None)
    arguments = {
        **strided("positions", op.positions, "bt"),
        **strided("offsets", offsets, ""),
        "slots": slots,
        "rows": slots.numel(),
        "sequences": slots.shape[1],
        "tokens": slots.shape[2],
        "capacity": op.capacity,
    }
    spec = SlotsSpec(schedule=schedules.SLOTS, offsets=offsets is not None, wrap=op.wrap)
    launcher.launch(spec, (ceil_div(slots.numel(), spec.schedule.rows),), arguments)
    return slots

"""Lowers `kv_update` and `cache_slots`."""

import dataclasses

import torch
from torch import Tensor

from ..ir import formats
from ..ir.kv_update import CacheSlots, KvUpdate
from ..kernels.launchers import Launcher, needs_wide_offsets, span_of, strided
from ..kernels.specs import SlotsSpec, WriteSpec
from . import operands, schedules
from .dispatch import lowers
from .formulas import apply_formulas
from .schedules import ceil_div


@lowers(KvUpdate)
def lower_kv_update(op: KvUpdate, launcher: Launcher) -> None:
    def batched(tensor: Tensor) -> Tensor:
        return tensor[None] if op.slot_mapping.ndim == 1 else tensor

    op = _apart_from_caches(_without_empty_latent(op))
    cache, slots = op.latent_cache, batched(op.slot_mapping)
    rope_cache = operands.typed_rope(op.rope_cache, op.cache_format)
    axes = "bthc" if cache.ndim == 4 else "btc"
    arguments = {
        **operands.cache_arguments("content", cache),
        **operands.cache_arguments("rope", rope_cache),
        **strided("new_content", batched(op.latent), axes),
        **strided("new_rope", None if rope_cache is None or op.rope is None else batched(op.rope), axes),
        **strided("slots", slots, "bt"),
        "count": slots.numel(),
        "tokens": slots.shape[1],
        "pages": cache.shape[0],
        "page_size": cache.shape[1],
    }
    formulas = {"new_content": op.latent_formula, "new_rope": op.rope_formula}
    hooks, more = apply_formulas(formulas, arguments, [batched(operand) for operand in op.operands or ()])
    arguments |= more
    spec = WriteSpec(
        schedule=schedules.WRITE,
        wide=needs_wide_offsets(arguments),
        hooks=hooks,
        content=operands.field_of(cache, op.latent.shape[-1], op.cache_format),
        rope=None if rope_cache is None else operands.field_of(rope_cache, rope_cache.shape[-1]),
    )
    if cache.numel():
        heads = cache.shape[2] if cache.ndim == 4 else 1
        launcher.launch(spec, (ceil_div(slots.numel(), spec.schedule.rows), heads), arguments)


def _without_empty_latent(op: KvUpdate) -> KvUpdate:
    """The kernel needs a first field, so a rope part beside a latent of width 0 takes that place."""
    if op.latent.shape[-1] or op.rope is None or op.rope_cache is None:
        return op
    cache = formats.typed_rope(op.rope_cache, op.cache_format)
    moved = dataclasses.replace(op, latent_cache=cache, latent=op.rope, latent_formula=op.rope_formula)
    return dataclasses.replace(moved, rope_cache=None, rope=None, rope_formula="", cache_format=formats.PLAIN)


def _apart_from_caches(op: KvUpdate) -> KvUpdate:
    """Copies any input that lies in a cache, since one program may store there before another has loaded it."""
    caches = [cache for cache in (op.latent_cache, op.rope_cache) if cache is not None]

    def apart(tensor: Tensor) -> Tensor:
        return tensor.clone() if any(_overlap(tensor, cache) for cache in caches) else tensor

    return dataclasses.replace(
        op,
        latent=apart(op.latent),
        rope=None if op.rope is None else apart(op.rope),
        slot_mapping=apart(op.slot_mapping),
        operands=op.operands and [apart(operand) for operand in op.operands],
    )


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether one starts between the other's first and last bytes."""
    a, b = (a, b) if a.data_ptr() <= b.data_ptr() else (b, a)
    gap = b.data_ptr() - a.data_ptr()
    # The first test is quick, and rules out nearly every pair.
    return gap < a.untyped_storage().nbytes() and not a.is_meta and gap < a.itemsize * span_of(a)


@lowers(CacheSlots)
def lower_cache_slots(op: CacheSlots, launcher: Launcher) -> Tensor:
    slots = op.empty_outputs()
    offsets = torch.stack(op.offsets) if len(op.offsets) > 1 else next(iter(op.offsets), None)
    arguments = {
        **strided("positions", op.positions, "rc"),
        **strided("offsets", offsets, ""),
        "slots": slots,
        "rows": slots.numel(),
        "sequences": slots.shape[1],
        "tokens": slots.shape[2],
        "capacity": op.capacity,
    }
    spec = SlotsSpec(schedule=schedules.SLOTS, wrap=op.wrap)
    launcher.launch(spec, (ceil_div(slots.numel(), spec.schedule.rows),), arguments)
    return slots

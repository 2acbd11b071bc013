"""Runs an op on its kernels and on its reference, and raises where the two differ by more than rounding explains."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from ..ir import IndexerTopk, KvUpdate, Op, formats

# The share of a row's largest value by which any of its values may differ, for the op's coarsest type.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# One step of e4m3, which a value that was rounded another way before may take.
FP8_STEP = 2**-3
# The same of e2m1: from 4 to 6, on top of a step of its e4m3 scale.
FP4_STEP = 1 / 3 + FP8_STEP

# What is compared, the kernels' values, the reference's, and the tolerance.
Pair = tuple[str, Tensor, Tensor, float]


class MismatchError(RuntimeError):
    """A rewritten graph's result is not the original's, or a kernel's is not its reference's.

    For a kernel, `op` holds the arguments, so the call can be repeated.
    """

    def __init__(self, message: str, op: Op | None = None) -> None:
        super().__init__(message)
        self.op = op


def run_compared(op: Op, on_kernels: Callable[[Any], Any], on_reference: Callable[[Any], Any]) -> Any:
    """Returns the kernels' result. After a mismatch, what `op` writes holds the reference's values."""
    written = {name: tensor for name, tensor in op.tensors().items() if name in op.mutates}
    copies: dict[str, Any] = {name: tensor.clone() for name, tensor in written.items()}
    twin = dataclasses.replace(op, **copies)
    want, got = on_reference(twin), on_kernels(op)
    for what, ours, theirs, tolerance in _pairs(op, twin, got, want):
        if (found := difference(ours, theirs, tolerance)) is not None:
            for name, tensor in written.items():
                tensor.copy_(copies[name])
            raise MismatchError(f"{op.name} ({op.compare_as}) differs from its reference in {what}: {found}", op)
    return got


def _tolerance(op: Op) -> float:
    return tolerance_for(op.tensors().values())


def tolerance_for(tensors: Collection[Tensor]) -> float:
    dtypes = {tensor.dtype for tensor in tensors}
    if any(tensor.is_cuda for tensor in tensors) and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)
    return max(TOLERANCES.get(dtype, 0.0) for dtype in {torch.float32, *dtypes})


def largest_in_rows(rows: Tensor) -> Tensor:
    """Each row's largest finite magnitude, or the mean of those if that is more, as a row may cancel to nothing."""
    largest = rows.abs().nan_to_num(0, 0, 0).amax(-1, keepdim=True)
    return largest.clamp_min(largest.sum() / largest.count_nonzero().clamp_min(1))


def differing(got: Tensor, want: Tensor, tolerance: float) -> Tensor:
    """Where the two differ by more than rounding explains."""
    if not want.is_floating_point():
        return got != want
    got, want = (each if each.dtype == torch.float64 else each.float() for each in (got, want))
    is_near = (got - want).abs() <= tolerance * largest_in_rows(want)
    return (got != want) & ~is_near & ~(got.isnan() & want.isnan())


def difference(got: Tensor, want: Tensor, tolerance: float) -> str | None:
    if not want.numel() or not (wrong := differing(got, want, tolerance)).any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    values = f"{got[first].item():.6g} rather than {want[first].item():.6g}"
    return f"{int(wrong.sum())} of {wrong.numel()} values, the first at {list(first)} being {values}"


@functools.singledispatch
def _pairs(op: Op, twin: Any, got: Any, want: Any) -> Iterator[Pair]:
    results = zip(got, want, strict=True) if isinstance(want, (tuple, list)) else [(got, want)] * (want is not None)
    for number, (ours, theirs) in enumerate(results):
        yield f"result {number}", ours, theirs, _tolerance(op)
    for name in op.mutates:
        if getattr(op, name) is not None:
            yield name, getattr(op, name), getattr(twin, name), _tolerance(op)


def _writes_to_each_slot(op: KvUpdate) -> Tensor:
    pages, page_size = op.latent_cache.shape[:2]
    slots = op.slot_mapping[(op.slot_mapping >= 0) & (op.slot_mapping < pages * page_size)].long()
    return torch.bincount(slots, minlength=pages * page_size).view(pages, page_size)


def _rope_caches(op: KvUpdate, twin: KvUpdate) -> list[Tensor]:
    caches = [each.rope_cache for each in (op, twin)]
    return [formats.typed_rope(cache, op.cache_format) for cache in caches if cache is not None and cache.shape[-1]]


def written_rows(op: KvUpdate, twin: KvUpdate) -> Iterator[Pair]:
    """The numbers at the slots of `op`, in its caches and in its twin's."""
    # Which of several rows stays in one slot is not defined.
    where: Any = (_writes_to_each_slot(op) == 1).nonzero(as_tuple=True)
    tolerance = _tolerance(op) if op.latent_cache.itemsize > 1 else FP8_STEP
    rows = [formats.read_rows(each.latent_cache, op.cache_format, op.latent.shape[-1], where) for each in (op, twin)]
    step = FP4_STEP if formats.FORMATS[op.cache_format].four_bit else tolerance
    yield "the rows written to latent_cache", rows[0], rows[1], step
    if ropes := _rope_caches(op, twin):
        yield "the rows written to rope_cache", ropes[0][where], ropes[1][where], tolerance


@_pairs.register
def _caches(op: KvUpdate, twin: KvUpdate, got: None, want: None) -> Iterator[Pair]:
    yield from written_rows(op, twin)
    is_untouched = _writes_to_each_slot(op) == 0

    def untouched(field: Tensor) -> Tensor:
        return field[is_untouched].contiguous().view(torch.uint8)

    packed, width = op.cache_format != formats.PLAIN, op.latent.shape[-1]
    fields = [
        formats.values_and_scales(cache, op.cache_format, width) if packed else (cache,)
        for cache in (op.latent_cache, twin.latent_cache)
    ]
    for ours, theirs in zip(*fields, strict=True):
        yield "the bytes of latent_cache's other rows", untouched(ours), untouched(theirs), 0
    if ropes := _rope_caches(op, twin):
        yield "the bytes of rope_cache's other rows", untouched(ropes[0]), untouched(ropes[1]), 0


@_pairs.register
def _selections(op: IndexerTopk, twin: IndexerTopk, got: Any, want: Any) -> Iterator[Pair]:
    """Rounding may swap keys near the k-th score, so a key that one side lacks is taken to score that."""
    if not want[1].numel():
        return
    yield "how many keys are selected", (got[1] >= 0).sum(-1), (want[1] >= 0).sum(-1), 0
    # Both sides multiply the same values and sum in fp32, whatever the types.
    tolerance = TOLERANCES[torch.float16]
    yield "the scores of the reference's keys", _scores_of(want[1], *got), want[0], tolerance
    yield "the scores of the selected keys", got[0], _scores_of(got[1], *want), tolerance


def _scores_of(keys: Tensor, scores: Tensor, selected: Tensor) -> Tensor:
    ordered, order = selected.sort()
    at = torch.searchsorted(ordered, keys).clamp_max(selected.shape[-1] - 1)
    # With fewer than k selected this is -inf, and rightly: then no key may be missing.
    least = scores.nan_to_num(torch.inf, torch.inf, -torch.inf).amin(-1, keepdim=True)
    return scores.gather(-1, order.gather(-1, at)).where(ordered.gather(-1, at) == keys, least)

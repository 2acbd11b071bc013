"""Lowers `mla_attention`, in absorbed or expanded form."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..ir import formats
from ..ir.attention import Attention, MlaAttention, SparseAttention
from ..ir.weights import Weight
from ..kernels.launchers import Launcher, needs_wide_offsets, strided
from ..kernels.prefill_specs import ExpandSpec, LiveKeysSpec
from ..kernels.specs import Schedule, padded
from . import cost, hopper_expansion, operands, packed, plans, prefill_schedules, schedules
from .attention_kernel import launch_attention
from .dispatch import lowers
from .heads import is_few, project_heads
from .schedules import ceil_div

AttentionT = TypeVar("AttentionT", bound=Attention)


@lowers(MlaAttention)
def lower_mla_attention(op: MlaAttention, launcher: Launcher) -> tuple[Tensor, Tensor]:
    out, lse = op.empty_outputs()
    if not op.has_keys or not lse.numel():
        return out.zero_(), lse.fill_(-torch.inf)
    if cost.choose_form(op) == "expanded" and can_expand(op):
        run_expanded(launcher, op, out, lse)
    else:
        attend = functools.partial(launch_attention, follows_projection=_projects_in_one_launch(op))
        run_absorbed(launcher, op, out, lse, attend)
    return out, lse


def _projects_in_one_launch(op: MlaAttention) -> bool:
    """Whether our kernel takes the queries as they lie. The attention's scratch could get the memory of a copy."""
    batch, tokens = op.q.shape[:2]
    is_plain = op.key_weight is not None and not op.weight_format
    return is_plain and 1 in (batch, tokens) and is_few(batch * tokens, op.q.itemsize)


def run_absorbed(
    launcher: Launcher,
    op: AttentionT,
    out: Tensor,
    lse: Tensor,
    attend: Callable[[Launcher, AttentionT, Tensor, Tensor], None],
) -> None:
    """Applies the projections to the queries and the output, around `attend`."""
    bytes_per_value = 0 if op.key_weight is None else op.q.itemsize
    if op.batch_invariant:
        keys = op.indices.shape[2] if isinstance(op, SparseAttention) else op.key_limit
        bytes_per_value = op.q.itemsize * plans.fixed_split_count(keys)
    bytes_per_query = op.q.shape[2] * op.latent_width * bytes_per_value
    for piece, (piece_out, piece_lse) in operands.within_budget(op, bytes_per_query, out, lse):
        if (weights := op.up_projections) is None:
            attend(launcher, piece, piece_out, piece_lse)
            continue
        q, mixed = (op.q.new_empty((*piece.q.shape[:3], op.latent_width)) for _ in range(2))
        project_heads(launcher, piece.q, weights[0], q, True, op.batch_invariant)
        attend(launcher, dataclasses.replace(piece, q=q, key_weight=None, value_weight=None), mixed, piece_lse)
        project_heads(launcher, mixed, weights[1], piece_out, False, op.batch_invariant, follows_attention=True)
        del q, mixed  # before the next piece asks for its own


def _expanded_bytes_per_head(op: Attention) -> int:
    return operands.expanded_rows(op.key_limit) * (op.q.shape[3] + op.value_width) * op.q.itemsize


def can_expand(op: Attention) -> bool:
    """Whether one head's keys and values fit the scratch budget. A ragged batch is expanded as a whole.

    A batch-invariant call may exceed the budget, because its form must not depend on its size.
    """
    sequences = 1 if op.query_start_loc is None else op.sequence_count
    stored = formats.FORMATS[op.cache_format]
    # The expansion reads latents in steps, each of one type and of whole bytes a value.
    is_projected = op.key_weight is not None and op.q.shape[3] > 0 and not (stored.tail or stored.four_bit)
    return is_projected and (op.batch_invariant or sequences * _expanded_bytes_per_head(op) <= operands.SCRATCH_BYTES)


def run_expanded(launcher: Launcher, op: Attention, out: Tensor, lse: Tensor, bits: Tensor | None = None) -> None:
    """Expands the live keys for as many sequences and heads at a time as the scratch budget holds."""
    batch, tokens, heads, _ = op.q.shape
    units = max(1, operands.SCRATCH_BYTES // _expanded_bytes_per_head(op))
    for first in range(0, batch, units):
        batches = slice(first, first + units)
        piece = op if batch <= units else operands.restrict(op, batches, slice(0, tokens))
        live, claims = _live_keys(launcher, piece)
        step = ceil_div(heads, ceil_div(heads, max(1, units // piece.sequence_count)))
        for head in range(0, heads, step):
            group = slice(head, head + step)
            expanded, value = _expand_heads(launcher, piece, group, live)
            piece_bits = None if bits is None else bits[batches]
            launch_attention(
                launcher,
                expanded,
                out[batches, :, group],
                lse[batches, :, group],
                value=value,
                bits=piece_bits,
                claims=claims,
            )
            del expanded, value


def _live_keys(launcher: Launcher, op: Attention) -> tuple[Tensor, Tensor]:
    """For each sequence, a range that holds every key its queries see. And a counter at 0, which saves a launch."""
    live, claims = (op.q.new_empty(shape, dtype=torch.int32) for shape in ((op.sequence_count, 2), 1))
    bounds = operands.visibility_arguments(dataclasses.replace(op, mask=None, holes=None), op.key_limit)
    spec = LiveKeysSpec(schedule=prefill_schedules.LIVE_KEYS, wide=needs_wide_offsets(bounds))
    launcher.launch(spec, (op.sequence_count,), bounds | {"live_keys": live, "claims": claims})
    return live, claims


def _expand_heads(launcher: Launcher, op: Attention, group: slice, live: Tensor) -> tuple[Attention, Tensor]:
    assert op.up_projections is not None
    to_keys, to_values = (weight[group] for weight in op.up_projections)
    rope, rows = operands.typed_rope(op.rope_cache, op.cache_format), operands.expanded_rows(op.key_limit)
    # Head after head, so that a tile is one run of memory.
    keys, values = (
        op.q.new_empty((weight.shape[0], op.sequence_count, rows, weight.shape[1])) for weight in (to_keys, to_values)
    )
    rope_copy = None if rope is None else op.q.new_empty((op.sequence_count, rows, op.rope_width))
    if not hopper_expansion.launch_expansion(launcher, op, group, live, keys, values, rope_copy):
        _project(launcher, op, to_keys, live, keys, rope, rope_copy)
        _project(launcher, op, to_values, live, values)
    expanded = dataclasses.replace(
        op,
        q=op.q[:, :, group],
        q_rope=None if op.q_rope is None else op.q_rope[:, :, group],
        latent_cache=keys.permute(1, 2, 0, 3)[:, : op.key_limit],
        rope_cache=None if rope_copy is None else rope_copy[:, : op.key_limit],
        cache_format=formats.PLAIN,
        block_table=None,
        mask=op.mask if op.mask is None or op.mask.shape[2] == 1 else op.mask[:, :, group],
        sinks=None if op.sinks is None else op.sinks[group],
    )
    return expanded, values.permute(1, 2, 0, 3)[:, : op.key_limit]


def _project(
    launcher: Launcher,
    op: Attention,
    weight: Weight,
    live: Tensor,
    out: Tensor,
    rope: Tensor | None = None,
    rope_copy: Tensor | None = None,
) -> None:
    heads, width, latent = weight.shape
    arguments = {
        **operands.cache_arguments("content", op.cache),
        **operands.cache_arguments("rope", rope),
        **operands.paging_arguments(op),
        **(
            packed.weight_arguments("weight", weight, "mr") if weight.format else strided("weight", weight.codes, "mrc")
        ),
        **strided("out", out.flatten(1, 2), "m"),
        **strided("rope_out", rope_copy, "m"),
        "live_keys": live,
        "heads": heads,
        "key_limit": op.key_limit,
    }

    def launch(schedule: Schedule) -> None:
        spec = ExpandSpec(
            schedule=schedule,
            wide=needs_wide_offsets(arguments),
            **operands.precision(op.q.dtype),
            native_fp8=launcher.target.has_fp8,
            content=operands.field_of(op.cache, latent, op.cache_format),
            rope=None if rope is None else operands.field_of(rope, rope.shape[-1]),
            width=width,
            depth=min(128 // op.q.itemsize, padded(latent), formats.FORMATS[op.cache_format].group or 128),
            paging=operands.paging_of(op, schedule.keys),
            packing=packed.packing_of(weight),
        )
        programs = (
            op.sequence_count
            * operands.expanded_rows(op.key_limit)
            // schedule.keys
            * ceil_div(heads * width, schedule.rows)
        )
        launcher.launch(spec, (programs,), arguments)

    schedules.first_that_fits(prefill_schedules.for_expansion(op.q.itemsize), launch)

"""Lowers `sparse_attention`: by gathering the selected rows or, in a short context, by masking the others."""

import dataclasses

import torch
from torch import Tensor

from ..ir.attention import SparseAttention
from ..kernels.launchers import Arguments, Launcher, needs_wide_offsets, strided
from ..kernels.specs import ResolveSpec
from . import cost, dense, operands, schedules
from .attention_kernel import launch_attention
from .dispatch import lowers
from .schedules import ceil_div


@lowers(SparseAttention)
def lower_sparse_attention(op: SparseAttention, launcher: Launcher) -> tuple[Tensor, Tensor]:
    out, lse = op.empty_outputs()
    if not op.has_keys or not op.indices.numel() or not lse.numel():
        return out.zero_(), lse.fill_(-torch.inf)
    if op.with_maximum:
        # Each split of the keys raises it to its own.
        lse.fill_(-torch.inf)
    if _should_mask(op):
        for piece, outputs in operands.within_budget(op, 4 * _words(op), out, lse):
            _run_masked(launcher, piece, *outputs)
    else:
        dense.run_absorbed(launcher, op, out, lse, _run_gathered)
    return out, lse


def _should_mask(op: SparseAttention) -> bool:
    per_head = op.value_cache is not None
    if op.batch_invariant or not (op.block_table is None if per_head else dense.can_expand(op)):
        return False
    if op.form != "auto":
        return op.form == "expanded"
    queries = op.q.shape[0] * op.q.shape[1] // op.sequence_count
    return not cost.gathering_is_cheaper(cost.Widths.of(op), per_head, queries, op.key_limit, op.indices.shape[2])


def _words(op: SparseAttention) -> int:
    """The words in one query's row of bits, which is padded to whole tiles."""
    return 8 * ceil_div(op.key_limit, 256)


def _run_masked(launcher: Launcher, op: SparseAttention, out: Tensor, lse: Tensor) -> None:
    bits = op.q.new_zeros((*op.q.shape[:2], _words(op)), dtype=torch.int32)
    unmasked = dataclasses.replace(op, mask=None, holes=None)
    reach = _resolve(launcher, unmasked, op.key_limit, {"words": bits, "words_stride_r": bits.shape[2]})
    op = dataclasses.replace(op, key_end=reach)
    if op.value_cache is None:
        dense.run_expanded(launcher, op, out, lse, bits)
    else:
        launch_attention(launcher, _split_keys(op), out, lse, value=op.value_cache, bits=bits)


def _run_gathered(launcher: Launcher, op: SparseAttention, out: Tensor, lse: Tensor) -> None:
    """Each query becomes a sequence of its own, whose block table lists the slots it selected."""
    for piece, outputs in operands.within_budget(op, 4 * op.indices.shape[2], out, lse):
        slots, reach, biases = piece.indices, None, None
        if not _indices_are_slots(piece):
            slots = piece.q.new_empty(slots.shape, dtype=torch.int32)
            if piece.mask is not None and piece.mask.dtype != torch.bool:
                biases = piece.q.new_empty(slots.shape, dtype=torch.float32)
            reach = _resolve(launcher, piece, piece.key_limit, {"slots": slots} | strided("biases", biases, ""))
        alone = dataclasses.replace(
            piece,
            q=_one_query_each(piece.q),
            q_rope=None if piece.q_rope is None else _one_query_each(piece.q_rope),
            block_table=slots.flatten(0, 1).contiguous(),
            key_start=None,
            key_end=None if reach is None else _one_query_each(reach),
            query_start_loc=None,
            mask=None if biases is None else _one_query_each(biases)[:, :, None],
            holes=None,
        )
        alone = alone if alone.value_cache is None else _split_keys(alone)
        launch_attention(launcher, alone, *map(_one_query_each, outputs), value=alone.value_cache, slots=True)


def _one_query_each(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1)[:, None]


def _indices_are_slots(op: SparseAttention) -> bool:
    hiding = op.block_table, op.key_start, op.key_end, op.mask, op.query_start_loc
    return op.distinct and op.sequence_count == 1 and all(tensor is None for tensor in hiding)


def _split_keys(op: SparseAttention) -> SparseAttention:
    """Keys of width 192 are read as 128 and 64, rather than padded to 256."""
    width = op.q.shape[-1]
    first = 1 << (width.bit_length() - 1)
    if first == width or first < 16:
        return op
    return dataclasses.replace(
        op,
        q=op.q[..., :first],
        q_rope=op.q[..., first:],
        latent_cache=op.cache[..., :first],
        rope_cache=op.cache[..., first:],
    )


def _resolve(launcher: Launcher, op: SparseAttention, key_limit: int, outputs: Arguments) -> Tensor:
    """Fills `outputs`, and returns for each query how far into them its visible keys reach."""
    reach = op.q.new_empty(op.q.shape[:2], dtype=torch.int32)
    arguments = {
        **strided("indices", op.indices, "btc"),
        **operands.paging_arguments(op),
        **operands.visibility_arguments(op, key_limit),
        **outputs,
        "reaches": reach,
        "k": op.indices.shape[2],
    }
    spec = ResolveSpec(
        schedule=schedules.RESOLVE,
        wide=needs_wide_offsets(arguments),
        paging=operands.paging_of(op, 1),
        visibility=operands.visibility_of(op),
        distinct=op.distinct,
    )
    launcher.launch(spec, (operands.block_count(op, 1, 1),), arguments)
    return reach

"""Sends each call of an IR op to its kernels or to its reference."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ..ir import CacheSlots, IndexerTopk, KvUpdate, MlaAttention, Moe, Op, Project, ProjectHeads, SparseAttention
from ..ir.torch_internals import settle_assembler
from ..kernels.launchers import CardLauncher, InterpretingLauncher, Launcher
from ..kernels.targets import OLDEST_ARCH, target_of
from . import cost, packed
from .comparison import run_compared
from .dense import lower_mla_attention
from .heads import lower_project_heads
from .indexer import lower_indexer_topk
from .moe import lower_moe
from .project import lower_project
from .sparse import lower_sparse_attention
from .writes import lower_cache_slots, lower_kv_update

LOWERINGS: dict[type[Op], Callable[[Any, Launcher], Any]] = {
    CacheSlots: lower_cache_slots,
    KvUpdate: lower_kv_update,
    MlaAttention: lower_mla_attention,
    IndexerTopk: lower_indexer_topk,
    SparseAttention: lower_sparse_attention,
    Moe: lower_moe,
    Project: lower_project,
    ProjectHeads: lower_project_heads,
}


def _obstacle(op: Op) -> str | None:
    """Why this call cannot run on a card's kernels."""
    if op.device.type != "cuda" or torch.version.hip:
        return f"its tensors are on {op.device}, and the kernels need an NVIDIA GPU"
    if target_of(op.device).arch < OLDEST_ARCH:
        return f"the kernels need a card of compute capability {OLDEST_ARCH / 10} or newer"
    return None


def needs_float64(op: Op) -> bool:
    return any(tensor.dtype == torch.float64 for tensor in op.tensors().values())


def kernels_for(op: Op) -> str:
    """What `op.kernels` comes to for these tensors: "triton", "interpret" or "reference"."""
    if op.kernels == "reference":
        return op.kernels
    obstacle = None if op.kernels == "interpret" else _obstacle(op)
    if needs_float64(op):
        obstacle = "there are no float64 kernels"
    if op.kernels == "auto":
        return "reference" if obstacle else "triton"
    if obstacle:
        raise ValueError(f'{op.name} cannot use kernels="{op.kernels}": {obstacle}. Use "auto" or "reference"')
    return op.kernels


def run_with(op: Op, launcher: Launcher) -> Any:
    """Run `op`'s kernels through `launcher`, without any check."""
    return LOWERINGS[type(op)](op, launcher)


@functools.cache
def _card_launcher(device: torch.device) -> Launcher:
    # So that an op is the same binary whether or not a compiled graph has run before it.
    settle_assembler()
    return CardLauncher(device)


def _execute(op: Op) -> Any:
    kernels = kernels_for(op)
    if kernels == "reference":
        if op.compare_as:
            raise ValueError(
                f"{op.name} ({op.compare_as}) runs on its reference, so there is nothing to compare that with; "
                'without a GPU, use kernels="interpret"'
            )
        return _run_reference(op)
    launcher = _card_launcher(op.device) if kernels == "triton" else InterpretingLauncher()
    if op.compare_as:
        # The reference rounds the rows as the kernels will.
        op = packed.with_products_chosen(op, launcher.target) if isinstance(op, (Moe, Project)) else op
        return run_compared(op, functools.partial(run_with, launcher=launcher), _run_reference)
    return run_with(op, launcher)


def _run_reference(op: Op) -> Any:
    if isinstance(op, MlaAttention):
        op = dataclasses.replace(op, form=cost.choose_form(op))
    return op.reference()


for _op in LOWERINGS:
    _op.execute = _execute

"""Which kernels an op would launch on a card, found by running its lowering on tensors that have no memory."""

import dataclasses
from typing import Any

import torch

from ..ir import Op
from ..ir.attention import Attention
from ..ir.sizes import example_size
from ..kernels.launchers import RecordingLauncher
from ..kernels.source import Kernel
from ..kernels.targets import INTERPRETER, TARGETS, Target, target_of
from . import hopper
from .dispatch import needs_float64, run_with


class Preview:
    """One op at the sizes of the call that was compiled. It generates no source until it is asked for kernels."""

    def __init__(self, op: Op) -> None:
        self._op = dataclasses.replace(op, **{name: _example(value) for name, value in vars(op).items()})
        # Where the reference runs, the kernels of interest are an H200's.
        self.target = {"interpret": INTERPRETER, "reference": TARGETS[90]}.get(op.kernels) or target_of(op.device)

    def kernels(self, target: Target | None = None) -> tuple[Kernel, ...]:
        if needs_float64(self._op):
            return ()
        recorder = RecordingLauncher(target or self.target)
        self.run(recorder)
        return tuple(dict.fromkeys(launch.kernel for launch in recorder.launches))

    def run(self, launcher: RecordingLauncher) -> None:
        run_with(self._op, launcher)

    def notes(self, target: Target | None = None) -> list[str]:
        """Why an attention cannot have the fastest schedules."""
        reason = hopper.obstacle(target or self.target) if isinstance(self._op, Attention) else None
        return [f"The portable schedules are used, not the Hopper ones: {reason}."] if reason else []


def _example(value: Any) -> Any:
    if isinstance(value, list):
        return [_example(item) for item in value]
    if isinstance(value, torch.Tensor):
        shape, strides = ([example_size(size) for size in sizes] for sizes in (value.shape, value.stride()))
        # The offset decides whether rows are aligned, and so which schedule can read them.
        offset = example_size(value.storage_offset())
        length = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        return torch.empty(length, dtype=value.dtype, device="meta").as_strided(shape, strides, offset)
    return example_size(value) if isinstance(value, torch.SymInt) else value

"""Ways to run a generated kernel: on a card, in Triton's interpreter, or only as far as its source or binary."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import binary_cache, triton_internals
from .source import Kernel, generate
from .specs import Spec
from .targets import INTERPRETER, Target, target_of

Arguments = dict[str, Any]
Grid = tuple[int, ...]


class TooLarge(RuntimeError):
    """The kernel needs more shared memory than the card has. Nothing was launched."""


class BuildFailure(RuntimeError):
    """This Triton cannot build a kernel that is written in Gluon. Nothing was launched, and the user was warned."""


def strided(name: str, tensor: Tensor | None, axes: str) -> Arguments:
    """A tensor and the strides of its leading `axes`, one letter each. An axis of size 1 broadcasts."""
    if tensor is None:
        return {}
    strides = zip(axes, tensor.shape, tensor.stride(), strict=False)
    return {name: tensor} | {f"{name}_stride_{axis}": 0 if size == 1 else step for axis, size, step in strides}


def needs_wide_offsets(arguments: Arguments) -> bool:
    """Whether some element lies 2^31 or more places from the start of its tensor."""
    return any(
        # The first test is quick, and rules out nearly every tensor.
        value.untyped_storage().nbytes() >= 1 << 31
        and sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True)) >= 1 << 31
        for value in arguments.values()
        if isinstance(value, Tensor)
    )


class Launcher:
    target: Target

    def launch(self, spec: Spec, grid: Grid, arguments: Arguments) -> None:
        if self.target.overlaps_launches and not spec.gluon:
            spec = _overlapping(spec)
        if all(grid):
            self._run(generate(spec, tuple(arguments)), grid, arguments)

    def _run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> None:
        raise NotImplementedError


@functools.cache
def _overlapping(spec: Spec) -> Spec:
    return dataclasses.replace(spec, overlaps_launch=True)


class CardLauncher(Launcher):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.target = target_of(device)
        self._refused: dict[Kernel, type[RuntimeError]] = {}
        binary_cache.install()

    def _run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> None:
        if kernel not in self._refused:
            try:
                with torch.cuda.device(self.device):
                    kernel.function[grid](*arguments.values(), **kernel.options)
                return
            except triton_internals.OutOfResources:
                self._refused[kernel] = TooLarge
            except triton_internals.BUILD_ERRORS as error:
                if not kernel.spec.gluon:
                    raise
                self._refused[kernel] = BuildFailure
                reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
                warnings.warn(
                    f"latentc uses a slower, portable kernel: this Triton cannot build {kernel.spec.name} ({reason})",
                    stacklevel=1,
                )
        raise self._refused[kernel](kernel.identifier)


class InterpretingLauncher(Launcher):
    """Runs the same source on the CPU, and refuses any access outside the tensors it was given."""

    def __init__(self, target: Target = INTERPRETER) -> None:
        self.target = target

    def _run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> None:
        triton_internals.interpret(kernel.function, grid, arguments)


class Launch(NamedTuple):
    kernel: Kernel
    grid: Grid


class RecordingLauncher(Launcher):
    """Notes what would be launched. The tensors may be on the meta device."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.launches: list[Launch] = []

    def _run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> None:
        self.launches.append(Launch(kernel, grid))


class CrossCompiler(RecordingLauncher):
    """Also builds each kernel for the target, which needs no card."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.binaries: list[Any] = []
        binary_cache.install()

    def _run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> None:
        binary = triton_internals.cross_compile(kernel.function, self.target.arch, arguments, kernel.options)
        if binary.metadata.shared > self.target.shared_bytes:
            raise TooLarge(kernel.identifier)
        self.binaries.append(binary)
        super()._run(kernel, grid, arguments)

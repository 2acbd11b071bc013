"""Ways to run a generated kernel: on a card, in Triton's interpreter, or only as far as its source or binary."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import binary_cache, triton_internals
from .source import Kernel, generate
from .specs import Spec
from .targets import INTERPRETER, Target, target_of

Arguments = dict[str, Any]
Grid = tuple[int, ...]
# Launches a kernel again, on arguments that Triton would specialise alike.
Relaunch = Callable[..., Any]
# About what arrives while a small kernel runs. More would delay that kernel's own reads.
PREFETCHED_BYTES = 4 << 20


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


def span_of(tensor: Tensor) -> int:
    """The elements from its first to its last."""
    return tensor.numel() and 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def needs_wide_offsets(arguments: Arguments) -> bool:
    """Whether some element lies 2^31 or more places from the start of its tensor."""
    # The first test is quick, and rules out nearly every tensor.
    tensors = (value for value in arguments.values() if isinstance(value, Tensor))
    return any(tensor.untyped_storage().nbytes() >= 1 << 31 and span_of(tensor) > 1 << 31 for tensor in tensors)


class Launcher:
    target: Target
    on_device: Callable[[], Any] = contextlib.nullcontext

    def launch(self, spec: Spec, grid: Grid, arguments: Arguments, ahead: Sequence[Tensor] = ()) -> None:
        """`ahead` holds weights that are worth prefetching, because reading them is all that takes time."""
        if self.target.overlaps_launches:
            spec = _overlapping(spec, self.target.arch == 90 and triton_internals.OVERWRITES_OPERANDS)
            arguments = arguments | _runs_of(ahead)
        if all(grid):
            self.run(generate(spec, tuple(arguments)), grid, arguments)

    def run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> Relaunch | None:
        raise NotImplementedError


def _runs_of(weights: Sequence[Tensor]) -> Arguments:
    """An equal share of the start of every row, so that all programs gain alike."""
    share, arguments = min(1, PREFETCHED_BYTES / max(1, sum(weight.nbytes for weight in weights))), Arguments()
    for number, weight in enumerate(weights):
        length = int(weight.shape[1:].numel() * weight.itemsize * share) // 16 * 16 if weight[:1].is_contiguous() else 0
        name, count = f"ahead{number}", len(weight) if length else 0
        arguments |= {name: weight, f"{name}_stride_r": weight.stride(0) * weight.itemsize}
        arguments |= {f"{name}_count": count, f"{name}_length": length}
    return arguments


@functools.cache
def _overlapping(spec: Spec, awaits_products: bool) -> Spec:
    return dataclasses.replace(spec, overlaps_launch=True, awaits_products=awaits_products)


class CardLauncher(Launcher):
    def __init__(self, device: torch.device) -> None:
        self.target, self.on_device = target_of(device), functools.partial(torch.cuda.device, device.index)
        self._index = device.index
        self._refused: dict[Kernel, type[RuntimeError]] = {}

    def run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> Relaunch:
        if kernel not in self._refused:
            try:
                with self.on_device(), binary_cache.in_use(self._index):
                    return kernel.function[grid](*arguments.values(), **kernel.options)[(*grid, 1, 1)]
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

    def run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> Relaunch:
        names = list(arguments)
        triton_internals.interpret(kernel.function, grid, arguments)
        return lambda *values: self.run(kernel, grid, dict(zip(names, values, strict=True)))


class Launch(NamedTuple):
    kernel: Kernel
    grid: Grid


class RecordingLauncher(Launcher):
    """Notes what would be launched. The tensors may be on the meta device."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.launches: list[Launch] = []

    def run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> None:
        self.launches.append(Launch(kernel, grid))


class CrossCompiler(RecordingLauncher):
    """Also builds each kernel for the target, which needs no card."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.binaries: list[Any] = []

    def run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> None:
        with binary_cache.in_use():
            binary = triton_internals.cross_compile(kernel.function, self.target.arch, arguments, kernel.options)
        if binary.metadata.shared > self.target.shared_bytes:
            raise TooLarge(kernel.identifier)
        self.binaries.append(binary)
        super().run(kernel, grid, arguments)

"""Python integers that change from step to step, such as the length that a sliding-window cache counts.

A CUDA graph would keep the values of its capture. So the host works them out, and kernels read them from memory.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

# From a step's integer inputs to the operands of its kernels, and to its results, with None for each tensor.
Arithmetic = Callable[..., tuple[Sequence[int], Sequence[int | None]]]
_held: contextvars.ContextVar[Sequence[Tensor] | None] = contextvars.ContextVar("held", default=None)


@contextlib.contextmanager
def read_from(operands: Sequence[Tensor]) -> Iterator[None]:
    """For a capture. Fill `operands` before each replay."""
    token = _held.set(operands)
    try:
        yield
    finally:
        _held.reset(token)


def _on_device(value: int, slot: int, device: torch.device) -> Tensor:
    held = _held.get()
    return _new(value, slot, device) if held is None else held[slot].clone()


def _new(value: int, slot: int, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.int64, device=device)


_LIBRARY = torch.library.Library("latentc", "FRAGMENT")
_LIBRARY.define("step_integer(SymInt value, int slot, Device device) -> Tensor")
_LIBRARY.impl("step_integer", _on_device, "CompositeExplicitAutograd")
torch.library.register_fake("latentc::step_integer", _new, lib=_LIBRARY)
step_integer = torch.ops.latentc.step_integer.default

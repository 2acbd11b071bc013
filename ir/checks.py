"""Argument checks whose errors name the argument."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .torch_internals import process_group_named

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def differs(a: Any, b: Any) -> bool:
    """Whether two sizes are known to differ. Symbolic sizes get the benefit of the doubt, and no guard."""
    unequal = a != b
    return unequal if isinstance(unequal, bool) else statically_known_true(unequal)


def expect(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[Any],
    dtypes: Collection[torch.dtype],
    *,
    broadcast: bool = False,
) -> None:
    """Check an optional tensor. A string in `shape` stands for any size; `broadcast` also admits sizes of 1."""
    if tensor is None:
        return
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if tensor.ndim != len(shape) or any(
        not isinstance(wanted, str) and differs(size, wanted) and (not broadcast or differs(size, 1))
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{', '.join(map(str, shape))}]")


def expect_nonzero(what: str, size: Any) -> None:
    if statically_known_true(size == 0):
        raise ValueError(f"{what} is 0; it must be at least 1")


def expect_together(**tensors: Tensor | None) -> None:
    if len({tensor is None for tensor in tensors.values()}) > 1:
        raise ValueError(f"{' and '.join(tensors)} must be given together")


def expect_group(name: str) -> Any:
    try:
        return process_group_named(name)
    except (RuntimeError, ValueError):
        raise ValueError(f"no process group is named {name!r}; pass mesh.get_group().group_name") from None


def expect_one_of(name: str, value: str, valid: Collection[str]) -> None:
    if value not in valid:
        raise ValueError(f"{name} is {value!r}; valid values: {', '.join(valid)}")


def expect_within(name: str, values: Tensor, low: int, high: int) -> None:
    outside = values[(values < low) | (values > high)]
    if outside.numel():
        raise ValueError(f"{name} holds {int(outside[0])}, outside the valid range {low} to {high}")

"""Lets a compiled `forward` reserve its pages, which is the host's work, without breaking the graph."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_CACHES: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def handle_for(cache: Any) -> Tensor:
    """Stands for `cache` in a graph. As a tensor it is an input, so that one graph serves all caches of a shape."""
    number = next(_NUMBERS)
    _CACHES[number] = cache
    return torch.tensor([number], device="cpu")


def _extend_rows(length: Tensor, handle: Tensor, rows: int, tokens: int, columns: int, retry: bool) -> Tensor:
    description = _CACHES[int(handle)].extend_rows(rows, tokens, retry)
    length.copy_(description[0, 1])
    return description


def _shape(length: Tensor, handle: Tensor, rows: int, tokens: int, columns: int, retry: bool) -> Tensor:
    return length.new_empty((rows, columns), dtype=torch.int32)


_LIBRARY = torch.library.Library("latentc", "FRAGMENT")
_LIBRARY.define(
    "extend_rows(Tensor(a!) length, Tensor handle, SymInt rows, SymInt tokens, SymInt columns, bool retry) -> Tensor",
    # Inductor then runs it between CUDA graphs, on every call.
    tags=(torch.Tag.cudagraph_unsafe,),
)
_LIBRARY.impl("extend_rows", _extend_rows, "CompositeExplicitAutograd")
torch.library.register_fake("latentc::extend_rows", _shape, lib=_LIBRARY)
extend_rows = torch.ops.latentc.extend_rows.default

"""The host's share of a `forward`, as ops, so that a compiled one stays a single graph.

They run outside CUDA graphs. A decode step has only `advance_rows`, which then overlaps the device's work.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import capture
from .capture import DEFERRING_OPS

_ROWS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def handle_for(rows: Any) -> Tensor:
    """Stands for a cache's `Rows` in a graph. As a tensor it is an input, so one graph serves many caches."""
    number = next(_NUMBERS)
    _ROWS[number] = rows
    return torch.tensor([number], device="cpu")


def _reserve_rows(handle: Tensor, length: Tensor, rows: int, tokens: int, columns: int) -> Tensor:
    with _rows_of(handle) as state:
        return state.reserve(rows, tokens)


def _table_shape(handle: Tensor, length: Tensor, rows: int, tokens: int, columns: int) -> Tensor:
    return length.new_empty((rows, columns), dtype=torch.int32)


def _advance_rows(
    handle: Tensor,
    table: Tensor | None,
    used: Tensor,
    tokens: int,
    padding: Tensor | None = None,
    length: Tensor | None = None,
    last_pool: Tensor | None = None,
) -> None:
    """`used`, the step's own copy of `table`, and `last_pool` are taken only to order this after their writes."""
    if not capture.defer(functools.partial(_advance, handle, tokens)):
        _advance(handle, tokens, table, padding, length)


def _advance(
    handle: Tensor,
    tokens: int,
    table: Tensor | None = None,
    padding: Tensor | None = None,
    length: Tensor | None = None,
) -> None:
    with _rows_of(handle) as state:
        state.advance(tokens, table, padding, length)


def _refuse_step(slots: Tensor) -> Tensor:
    raise ValueError(
        "this step is stale: one of its requests was removed, rolled back or forked after it was prepared. "
        "If it has not run, rollback its tokens from the requests that still hold them, and prepare another"
    )


@contextlib.contextmanager
def _rows_of(handle: Tensor) -> Iterator[Any]:
    state = _ROWS[int(handle)]
    try:
        yield state
    except Exception:
        # The graph may already have advanced the length that it keeps on the device.
        state.select(state.requests)
        state.was_refused = True
        raise


_LIBRARY = torch.library.Library("latentc", "FRAGMENT")


def _define(schema: str, run: Callable[..., Any], shape: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"latentc::{name}", shape, lib=_LIBRARY)
    return getattr(torch.ops.latentc, name).default


reserve_rows = _define(
    "reserve_rows(Tensor handle, Tensor length, SymInt rows, SymInt tokens, SymInt columns) -> Tensor",
    _reserve_rows,
    _table_shape,
)
advance_rows = _define(
    "advance_rows(Tensor(a!) handle, Tensor(b!)? table, Tensor used, SymInt tokens, "
    "Tensor? padding=None, Tensor(c!)? length=None, Tensor? last_pool=None) -> ()",
    _advance_rows,
    lambda *_: None,
)
DEFERRING_OPS.add(advance_rows)
# An error raised while Dynamo traces would leave a graph break behind, for sound steps too.
refuse_step = _define("refuse_step(Tensor slots) -> Tensor", _refuse_step, torch.empty_like)

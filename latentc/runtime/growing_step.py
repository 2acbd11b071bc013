"""Replays a step whose caches grow by concatenation, on copies of them that have room to spare.

The caller's tensors are only read, and it gets new ones back, as from `torch.cat`. So nothing here depends on what
the last call was.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir import torch_internals as internals
from .capture import MOST_TOKENS, CapturedStep, PlainStep

_LEAST_CAPACITY = 256
_MOST_ROOMS = 8
# Of the card's memory. A larger cache takes so long to read that the host's time matters little.
_HELD_SHARE = 1 / 32


class Growth(NamedTuple):
    """The compiled step takes its operands, its masks, the new rows' slots and the caches, in this order."""

    step: PlainStep
    prepare: Callable[..., tuple[list[Any], list[Tensor], list[Tensor]]]  # gives operands, masks and the old caches
    tokens: int
    axes: list[int]  # along which each cache grows
    results: list[int]  # places among the new caches and, after them, the compiled step's results


class _Room:
    """Caches `[batch, capacity, width]`. Those alike lie in one tensor, so that two launches fill them all."""

    def __init__(self, pasts: Sequence[Tensor], capacity: int, tokens: int) -> None:
        alike, batch = defaultdict(list), len(pasts[0])
        for place, past in enumerate(pasts):
            alike[past.dtype, past.ndim, past.shape[-1]].append(place)
        self._stacks = [
            (places, pasts[places[0]].new_empty(len(places), batch, capacity, width))
            for (_, _, width), places in alike.items()
        ]
        caches = {place: cache for places, stack in self._stacks for place, cache in zip(places, stack, strict=True)}
        self.caches = [caches[place] for place in range(len(pasts))]
        self.first_slots = _first_slots(pasts[0], capacity, tokens)
        self.nbytes = sum(stack.nbytes for _, stack in self._stacks)

    def fill(self, pasts: Sequence[Tensor], length: int) -> None:
        for places, stack in self._stacks:
            live = stack[:, :, :length]
            live.copy_(torch.stack([pasts[place] for place in places]).view(live.shape))


class GrowingStep:
    def __init__(self, compiled: Callable[..., Sequence[Tensor]], growth: Growth) -> None:
        self._compiled, self._growth = compiled, growth
        self._rooms: dict[Hashable, tuple[_Room, CapturedStep]] = {}
        self._budget = _HELD_SHARE * card_memory(growth.step.device)
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        growth = self._growth
        with torch.autocast(growth.step.device.type, enabled=False):
            operands, masks, pasts = growth.prepare(*inputs)
            batch, length = len(pasts[0]), pasts[0].shape[growth.axes[0]]
            grown = length + growth.tokens
            capacity = max(_LEAST_CAPACITY, 1 << (grown - 1).bit_length())
            needed = sum(past.nbytes for past in pasts) // length * capacity
            if needed > self._budget or batch * growth.tokens > MOST_TOKENS or torch.cuda.is_current_stream_capturing():
                caches = [past.new_empty(batch, grown, past.shape[-1]) for past in pasts]
                for cache, past in zip(caches, pasts, strict=True):
                    cache[:, :length] = past.view(batch, length, -1)
                slots = _first_slots(pasts[0], grown, growth.tokens) + length
                results = self._compiled(*operands, *masks, slots, *caches)
            else:
                masks = [torch.nn.functional.pad(mask, (0, capacity - grown)) for mask in masks]
                with self._lock:
                    room, step = self._room_for(pasts, capacity)
                    room.fill(pasts, length)
                    results = step(*operands, *masks, room.first_slots + length, *room.caches)
                    caches = [torch.narrow_copy(cache, 1, 0, grown) for cache in room.caches]
        shaped = [
            cache.view(*past.shape[:axis], grown, *past.shape[axis + 1 :])
            for cache, past, axis in zip(caches, pasts, growth.axes, strict=True)
        ]
        everything = [*shaped, *results]
        return [everything[place] for place in growth.results]

    def _room_for(self, pasts: Sequence[Tensor], capacity: int) -> tuple[_Room, CapturedStep]:
        growth = self._growth
        key = len(pasts[0]), capacity, internals.current_stream(growth.step.device)
        if (found := self._rooms.pop(key, None)) is None:
            with torch.inference_mode(False):
                room = _Room(pasts, capacity, growth.tokens)
            no_integers = (), [None] * sum(place >= len(pasts) for place in growth.results)
            found = room, CapturedStep(self._compiled, growth.step._replace(integers=[]), lambda: no_integers)
        self._rooms[key] = found
        while len(self._rooms) > _MOST_ROOMS or sum(room.nbytes for room, _ in self._rooms.values()) > self._budget:
            del self._rooms[next(iter(self._rooms))]
        return found


def card_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def _first_slots(past: Tensor, capacity: int, tokens: int) -> Tensor:
    starts = torch.arange(0, len(past) * capacity, capacity, device=past.device)
    return starts[:, None] + torch.arange(tokens, device=past.device)

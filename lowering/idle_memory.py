"""Uses the time in which a captured step of one token leaves the memory idle: from a cache write to the experts.

A branch of the graph then prefetches the weights that come next. It changes no value, and no kernel waits for it.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ir import KvUpdate, Moe, Op, Project
from ..ir.reader import Reader
from ..kernels.launchers import Arguments, Launcher
from ..kernels.portable.paced_prefetch import PACED_BYTES
from ..kernels.row_specs import PacedPrefetchSpec
from ..kernels.source import generate
from ..kernels.specs import Schedule
from . import one_row

# For Hopper: what its L2 cache keeps until it is used, and about two thirds of its memory's rate.
_ROOM_BYTES, _BYTES_PER_CYCLE = 30 << 20, 1150
_PROGRAMS = 32
_SPEC = PacedPrefetchSpec(schedule=Schedule(rows=1, keys=1, warps=1))


def runs_for(ops: Sequence[Op]) -> list[Tensor]:
    """What to prefetch while `ops` run. Whatever else they read takes up room, and the memory's time."""
    room, runs = _ROOM_BYTES, list[Tensor]()
    for op in ops:
        weights = _read_first(op)
        if weights and all(weight.is_contiguous() and weight.data_ptr() % 16 == 0 for weight in weights):
            share = max(room, 0) // len(weights)
            taken = [weight.view(-1)[: min(share, weight.nbytes) // 16 * 16 // weight.itemsize] for weight in weights]
            room, runs = room - sum(run.nbytes for run in taken), runs + [run for run in taken if len(run)]
        if isinstance(op, Reader):
            room -= 2 * op.sequence_count * op.key_limit * op.cache.shape[2:].numel() * op.cache.itemsize
        elif isinstance(op, Moe) or (isinstance(op, Project) and not weights):
            break
    return runs


def _read_first(op: Op) -> list[Tensor]:
    """Only the kernels of one row gain, since the others' own reads would push these out of the cache."""
    if isinstance(op, Project) and one_row.suits_projection(op):
        return op.weights
    if isinstance(op, Moe) and one_row.suits_experts(op) and not op.group:
        return list((op.shared_weights or ())[:2])
    return []


def prefetch_paced(runs: Sequence[Tensor], launcher: Launcher) -> None:
    arguments: Arguments = {"period": _PROGRAMS * PACED_BYTES.value // _BYTES_PER_CYCLE}
    for number, run in enumerate(runs):
        arguments |= {f"run{number}": run, f"run{number}_length": run.nbytes}
    launcher.run(generate(_SPEC, tuple(arguments)), (_PROGRAMS,), arguments)


@functools.cache
def _branch_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out the streams of each priority in a ring, so one of the usual priority may be the capture's own."""
    return torch.cuda.Stream(device, priority=-1)


class PrefetchBranch:
    """For one capture on the current stream. It is told of each op before that runs, and joined at the end."""

    def __init__(self, launcher: Launcher, device: torch.device) -> None:
        self._launcher, self._stream, self._has_forked = launcher, _branch_stream(device), False
        self._since: torch.cuda.Event | None = None
        self._ops: list[Op] = []

    def note(self, op: Op) -> None:
        if isinstance(op, KvUpdate):
            self._fork()
            self._since = torch.cuda.current_stream().record_event()
        elif self._since is not None:
            self._ops.append(op)

    def join(self) -> None:
        self._fork()
        if self._has_forked:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _fork(self) -> None:
        """A capture only notes what follows what, so the branch can start at a point that has long been passed."""
        runs, self._ops = runs_for(self._ops), []
        if runs and self._since is not None:
            self._stream.wait_event(self._since)
            self._has_forked = True
            with torch.cuda.stream(self._stream):
                prefetch_paced(runs, self._launcher)

"""The collectives that ops call inside themselves, on a process group that is named in the op's arguments."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ...ir.checks import expect_group

_meters: list[Counter[str]] = []


@contextlib.contextmanager
def measure_traffic() -> Iterator[Counter[str]]:
    """Counts, by collective, the bytes that latentc has this rank send. Rings are assumed, as NCCL uses them."""
    meter: Counter[str] = Counter()
    _meters.append(meter)
    try:
        yield meter
    finally:
        _meters[:] = [other for other in _meters if other is not meter]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@dataclass(frozen=True)
class Ranks:
    """A process group. Every result is complete, and on the current stream, when its call returns."""

    group: dist.ProcessGroup

    @classmethod
    def named(cls, name: str) -> "Ranks":
        return cls(expect_group(name))

    @property
    def size(self) -> int:
        return self.group.size()

    @property
    def rank(self) -> int:
        return self.group.rank()

    def backend(self, device_type: str) -> str:
        """The backend that carries such a device's tensors, or "" if there is none."""
        # `dist.get_backend` only repeats what was asked for, which is "undefined" after `init_device_mesh` alone.
        pairs = (pair.partition(":") for pair in dist.get_backend_config(self.group).split(","))
        return next((backend for device, _, backend in pairs if device == device_type), "")

    def sum_(self, tensor: Tensor) -> Tensor:
        """All-reduces a contiguous tensor in place."""
        if self.size > 1 and tensor.numel():
            self._start("all_reduce", 2 * tensor.nbytes * (self.size - 1) // self.size)
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, `[ranks, ...]`."""
        gathered = tensor.new_empty((self.size, *tensor.shape))
        if tensor.numel():
            self._start("all_gather", tensor.nbytes * (self.size - 1))
            dist.all_gather(list(_as_bytes(gathered).view(self.size, -1)), _as_bytes(tensor), group=self.group)
        return gathered

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends `sent[i]` of `rows` to rank `i`, in order, and returns the rows that arrive."""
        arrived = rows.new_empty((sum(received), *rows.shape[1:]))
        row_bytes = rows.shape[1:].numel() * rows.element_size()
        self._start("all_to_all", (sum(sent) - sent[self.rank]) * row_bytes)
        bytes_in, bytes_out = ([count * row_bytes for count in counts] for counts in (received, sent))
        dist.all_to_all_single(_as_bytes(arrived), _as_bytes(rows), bytes_in, bytes_out, group=self.group)
        return arrived

    def transpose(self, parts: Tensor) -> Tensor:
        """Sends `parts[i]` to rank `i`. Part `i` of the result came from rank `i`."""
        return self.exchange(parts, [1] * self.size, [1] * self.size)

    def _start(self, collective: str, sent: int) -> None:
        if is_capturing() and "nccl" not in self.backend("cuda"):
            raise RuntimeError("a CUDA graph can record NCCL's collectives only; compile without reduce-overhead")
        for meter in _meters:
            meter[collective] += sent


def _as_bytes(tensor: Tensor) -> Tensor:
    """Bytes travel on every backend, whichever dtypes it knows."""
    flat = tensor.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def pack(*fields: Tensor) -> Tensor:
    """Tensors `[rows, width]` of any dtypes, side by side as bytes, so that one collective moves them all."""
    widths = [field.shape[1] * field.element_size() for field in fields]
    return torch.cat([_as_bytes(f).view(f.shape[0], width) for f, width in zip(fields, widths, strict=True)], 1)


def unpack(packed: Tensor, *like: Tensor) -> list[Tensor]:
    """The inverse of `pack`, for any number of rows."""
    parts = packed.split([field.shape[1] * field.element_size() for field in like], 1)
    fields = [field.new_empty((packed.shape[0], field.shape[1])) for field in like]
    for field, part in zip(fields, parts, strict=True):
        _as_bytes(field).view(part.shape).copy_(part)
    return fields

"""The facts about a card that schedules depend on."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Target:
    arch: int
    multiprocessors: int
    shared_bytes: int  # the most that one program may use
    assembles: bool = True  # whether kernels may hold inline assembly
    bytes_per_second: float = math.inf  # of its memory, at the peak

    @property
    def has_fp8(self) -> bool:
        return self.arch >= 89

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.arch >= 90


# A100, H100 and H200, B200, RTX 5090.
TARGETS = {
    80: Target(80, 108, 166_912),
    90: Target(90, 132, 232_448),
    100: Target(100, 148, 232_448),
    120: Target(120, 170, 101_376),
}
# Few multiprocessors keep interpretation quick, and still split the keys of a small batch.
INTERPRETER = Target(80, 12, 166_912, assembles=False)
OLDEST_ARCH = 80


@functools.cache
def target_of(device: torch.device) -> Target:
    card: Any = torch.cuda.get_device_properties(device)
    rate = 2 * 1e3 * card.memory_clock_rate * card.memory_bus_width / 8
    arch = 10 * card.major + card.minor
    return Target(arch, card.multi_processor_count, card.shared_memory_per_block_optin, bytes_per_second=rate)

"""Times shapes that no kernel was tuned on, beside the fastest peer: python -m benchmarks.sweep"""

import itertools
import sys
from collections.abc import Callable
from functools import partial

import torch

from . import ops, timing
from .workloads import Workload, decode, indexer_decode, indexer_prefill, prefill, sparse_decode

_MOST_CACHED_TOKENS = 1 << 20
_LENGTHS = itertools.cycle((700, 3000, 12000, 50000, 1500, 24000, 6000))
SHAPES: list[Callable[[], Workload]] = [
    *(
        partial(decode, batch, heads, min(next(_LENGTHS), _MOST_CACHED_TOKENS // batch), queries)
        for heads, queries, batch in itertools.product((16, 32, 64, 128), (1, 2), (2, 12, 40, 200))
    ),
    *(partial(sparse_decode, batch, heads, 8192) for heads in (64, 128) for batch in (2, 24, 96)),
    *(partial(indexer_decode, *shape) for shape in ((1, 131072), (12, 8192), (24, 50000), (200, 4096))),
    *(partial(indexer_prefill, *shape) for shape in ((1024, 8192), (2048, 65536))),
    *(partial(prefill, *shape) for shape in ((1000, 128), (4096, 16), (4096, 64), (32768, 16))),
]


def name_of(shape: Callable[[], Workload]) -> str:
    assert isinstance(shape, partial)
    return f"{shape.func.__name__}{shape.args}"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("needs a CUDA device")
    print(timing.machine())
    speeds = {}
    for first in range(0, len(SHAPES), 12):
        together = SHAPES[first : first + 12]
        for shape, result in zip(together, timing.in_turn(ops.measure, [(each,) for each in together]), strict=True):
            print(ops.describe(name_of(shape), result), flush=True)
            speeds[name_of(shape)] = result["peer_us"] / result["us"] if "peer_us" in result else 0.0
    worst = min(speeds, key=speeds.__getitem__)
    print(f"The worst is {worst}, at {speeds[worst]:.2f}x.")
    sys.exit(not speeds[worst])


if __name__ == "__main__":
    main()

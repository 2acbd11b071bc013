"""The host's time for an uncaptured op call, beside bare Triton launches: python -m benchmarks.launch_cost"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch

from latentc.ir import CacheSlots, KvUpdate, Moe, Op, Project
from latentc.kernels.launchers import Arguments, CardLauncher, Grid, Relaunch
from latentc.kernels.source import Kernel
from latentc.lowering import run_with

from . import timing, workloads

# Few enough that the card's queue never fills, and the host never waits.
CALLS, ROUNDS = 100, 15


class Keeper(CardLauncher):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.launches: list[tuple[Any, Grid, list[Any], dict[str, Any]]] = []

    def run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> Relaunch:
        relaunch = super().run(kernel, grid, arguments)
        self.launches.append((kernel.function, grid, list(arguments.values()), kernel.options))
        return relaunch

    def launch_bare(self) -> None:
        for function, grid, values, options in self.launches:
            function[grid](*values, **options)


def small_ops() -> list[Op]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    positions, experts = torch.arange(8, device="cuda")[None], normal(8, 256, 256)
    return [
        CacheSlots(positions=positions, offsets=[], capacity=64),
        KvUpdate(
            latent_cache=normal(1, 64, 512), rope_cache=normal(1, 64, 64), latent=normal(1, 8, 512),
            rope=normal(1, 8, 64), slot_mapping=positions,
        ),
        workloads.decode(2, 16, 2048).op,
        workloads.sparse_decode(2, 128, 4096).op,
        workloads.indexer_decode(2, 4096).op,
        Project(rows=normal(1, 256), weights=[normal(256, 256), normal(512, 256)]),
        Moe(
            hidden=normal(1, 256), expert_ids=positions, expert_weights=normal(1, 8), gate_weight=experts,
            up_weight=experts, down_weight=experts,
        ),
    ]  # fmt: skip


def host_microseconds(*calls: Callable[[], Any]) -> list[float]:
    """For each, the best of rounds that they take in turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            own.append(1e6 * (time.perf_counter() - start) / CALLS)
    return [min(own) for own in times]


def measure(op: Op) -> timing.Job:
    keeper = Keeper(op.device)
    run_with(op, keeper)
    defaults = {field.name: field.default for field in dataclasses.fields(op)}
    given = {name: value for name, value in vars(op).items() if value is not defaults[name]}
    yield
    call, bare = host_microseconds(lambda: op.overload(**given), keeper.launch_bare)
    return {"op": op.name, "launches": len(keeper.launches), "us": call, "bare_us": bare}


def _job(number: int) -> timing.Job:
    return (yield from measure(small_ops()[number]))


def main() -> None:
    print(timing.machine())
    for result in timing.in_turn(_job, [(number,) for number in range(len(small_ops()))]):
        line = "{op:17} {launches} launches: {us:5.1f} us, bare {bare_us:5.1f} us"
        print(result.get("error") or f"{line.format(**result)}, {result['us'] / result['bare_us']:.2f}x")


if __name__ == "__main__":
    main()

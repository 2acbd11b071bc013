"""Shares the cases among processes on one card.

Building kernels takes cores, and large cases take memory. So many workers first run the cases that fit into their
shares of the memory, which builds the kernels. Then one worker, with all of it, runs the rest.
"""

import contextlib
import multiprocessing
import random
import time
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Event

import torch
from torch import Tensor

from latentc.kernels.launchers import CrossCompiler
from latentc.kernels.targets import target_of

from .builds import build_kernels
from .cases import V4, V32, V41, V41_FP4, VALUES, Case, Dense, Prefill, Sparse, all_cases
from .errors import complaints, measure
from .log import Log
from .rows import pool_of

# What a process takes on a card besides its tensors.
CONTEXT_BYTES = 700e6
# Processes take turns on a card, so each wait for it takes milliseconds.
_CASES_PER_WAIT = 32
_GRACE_SECONDS = 5
_HUGE_BYTES = 4e9


@dataclass(frozen=True)
class Run:
    log: Log
    device: str
    kernels: str
    jobs: int
    memory: float
    deadline: float
    only: str
    sample: int | None

    def cases(self) -> dict[str, list[Case]]:
        kinds = {kind: cases for kind, cases in all_cases().items() if self.only in kind}
        if self.sample is None:
            return kinds
        pick = random.Random(0).sample
        return {kind: [c.shrunk(2) for c in pick(own, min(self.sample, len(own)))] for kind, own in kinds.items()}


def run_all(run: Run) -> None:
    spawn = multiprocessing.get_context("spawn")
    claimed, is_alone = (spawn.Value("i", 0), spawn.Value("i", 0)), spawn.Event()
    workers = [
        spawn.Process(target=_work_beside_others, args=(run, *claimed)) for _ in range(run.jobs * (run.jobs > 1))
    ]
    # The last worker starts now, so that it has imported everything by its turn.
    workers.append(spawn.Process(target=_work_alone, args=(run, is_alone)))
    for worker in workers:
        worker.start()
    judged = -1
    try:
        for worker in workers:
            if worker is workers[-1]:
                is_alone.set()
            worker.join(min(max(0, run.deadline + _GRACE_SECONDS - time.time()), 1e6))
            # A fault on the card ends a process. Another takes over, as long as that gets anywhere.
            if worker is workers[-1] and worker.exitcode and judged < (judged := len(run.log.verdicts())):
                workers.append(spawn.Process(target=_work_alone, args=(run, is_alone)))
                workers[-1].start()
    finally:
        for worker in workers:
            worker.kill()


def _specialisation(case: Case) -> Hashable:
    """Cases that agree in this need the same few kernels."""
    if isinstance(case, Dense):
        return "dense", case.heads, case.key_heads
    if isinstance(case, Prefill):
        return "prefill", case.heads, case.width, case.sinks
    return case.kind, case.heads, len(case.selections)


def bytes_needed(case: Case) -> float:
    """An estimate, without the reference. A case that runs out of memory beside others is left for the last worker."""
    if isinstance(case, Dense):
        return case.batch * ((case.keys + 64) * case.key_heads * 1250 + case.queries * case.heads * 4000)
    if isinstance(case, Prefill):
        return case.queries * (case.heads * 3000 + case.keys * 5 + case.count * 50)
    caches = [(each.keys + each.block_size) * 700 for each in case.selections]
    return case.batch * (sum(caches) + max(caches) + case.queries * case.heads * VALUES * 14 * len(caches))


def _groups(cases: Iterable[Case]) -> list[list[Case]]:
    groups: dict[Hashable, list[Case]] = {}
    for case in cases:
        groups.setdefault(_specialisation(case), []).append(case)
    return sorted(groups.values(), key=len, reverse=True)


def _claim(groups: list[list[Case]], claimed: Synchronized, log: Log) -> Iterator[Case]:
    """The open cases of one group after another that no other worker has taken."""
    done = log.verdicts()
    while True:
        with claimed.get_lock():
            number, claimed.value = claimed.value, claimed.value + 1
        if number >= len(groups):
            return
        yield from (case for case in groups[number] if repr(case) not in done)


def _work_beside_others(run: Run, claimed: Synchronized, claimed_builds: Synchronized) -> None:
    memory, cases = run.memory / run.jobs - CONTEXT_BYTES, [case for own in run.cases().values() for case in own]
    small = _groups(case for case in cases if bytes_needed(case) < 0.6 * memory)
    _work(run, _claim(small, claimed, run.log), memory, is_last=False)
    if run.device == "cuda" and run.kernels != "reference":
        # These need kernels of their own, with 64-bit offsets, which the last worker would build one by one.
        huge = _groups(case for case in cases if bytes_needed(case) > _HUGE_BYTES)
        for case in _claim(huge, claimed_builds, run.log):
            # What fails here fails again when the case runs, and is reported then.
            with contextlib.suppress(Exception):
                build_kernels(case, CrossCompiler(target_of(torch.device("cuda", 0))))


def _work_alone(run: Run, is_alone: Event) -> None:
    cases = [case for own in run.cases().values() for case in own]
    is_alone.wait()
    done = run.log.verdicts()
    if left := [case for case in cases if repr(case) not in done]:
        print(f"{len(left)} cases are left for one worker after {time.time() - run.log.started:.0f} s", flush=True)
        _work(run, iter(left), run.memory - CONTEXT_BYTES, is_last=True)


def _work(run: Run, cases: Iterator[Case], memory: float, is_last: bool) -> None:
    device = torch.device(run.device)
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.bfloat16)
    # Sparse decoding is most of the work. On a card its reference takes TF32 products, as the suite's own does.
    quick = torch.float32 if device.type == "cuda" else torch.float64
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, memory / torch.cuda.mem_get_info()[1]))
        torch.set_float32_matmul_precision("high")
        # What lives on, cuBLAS's workspace too, comes first: later it could pin a large block of the allocator.
        for layout in (V32, V4, V41, V41_FP4):
            values = pool_of(layout, device, quick).values
            torch.mm(values[:64], values[:64].T)
    pending: list[tuple[Case, Tensor]] = []
    for case in cases:
        if time.time() > run.deadline:
            break
        if bytes_needed(case) > _HUGE_BYTES:
            # Or its small tensors would split the cached blocks that its large ones need.
            torch.cuda.empty_cache()
        try:
            precision = quick if isinstance(case, Sparse) else torch.float64
            pending.append((case, measure(case, device, run.kernels, precision, int(min(memory / 4, 2e9)))))
            if len(pending) >= _CASES_PER_WAIT or device.type == "cpu":
                _judge(run.log, pending)
        except Exception as error:
            if is_last or "out of memory" not in str(error):
                run.log.add(case, [f"{type(error).__name__}: {error}"])
                _judge(run.log, pending)
    _judge(run.log, pending)


def _judge(log: Log, pending: list[tuple[Case, Tensor]]) -> None:
    numbers = iter(torch.cat([measured for _, measured in pending]).tolist() if pending else [])
    for case, measured in pending:
        own = [next(numbers) for _ in range(len(measured))]
        log.add(case, complaints(case, own), own)
    pending.clear()

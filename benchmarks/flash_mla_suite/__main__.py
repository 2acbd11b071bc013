"""Runs the cases of FlashMLA's test suite through latentc.compat.flash_mla, and exits with 0 only if all pass."""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path

import torch

from .log import Log
from .workers import CONTEXT_BYTES, Run, run_all


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flash_mla_suite", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--kernels", choices=["auto", "triton", "interpret", "reference"], default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--memory", type=float, default=15, help="GB of the card for all workers; a few cases need 12")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    parser.add_argument(
        "--log", type=Path, help="results are appended to it, and cases that it shows passed are skipped"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="only the kinds whose name holds this")
    parser.add_argument(
        "--sample", type=int, metavar="N", help="only N cases of each kind, made small enough for a CPU"
    )
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("there is no CUDA device; try --device cpu --sample 5")
    if options.jobs < 1 or options.memory * 1e9 / options.jobs < CONTEXT_BYTES + 3e8:
        parser.error("--jobs must be at least 1, and each needs 1 GB of --memory")
    if options.sample is not None and options.sample < 1:
        parser.error("--sample must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        log = Log(options.log or Path(folder, "log"), f"{options.device} {options.kernels}")
        limits = options.jobs, options.memory * 1e9, log.started + options.seconds
        run = Run(log, options.device, options.kernels, *limits, options.only, options.sample)
        if not run.cases():
            parser.error(f"no kind of case has {options.only!r} in its name")
        log.path.parent.mkdir(parents=True, exist_ok=True)
        log.path.touch()
        run_all(run)
        return 0 if report(run) else 1


def report(run: Run) -> bool:
    """Prints the failures and the counts. Returns whether all cases passed."""
    verdicts, counts = run.log.verdicts(), {}
    for kind, cases in run.cases().items():
        faults = [verdicts.get(repr(case)) for case in cases]
        for case, own in zip(cases, faults, strict=True):
            if own:
                print(f"FAILED {case}: {'; '.join(own)}")
        counts[kind] = faults.count([]), sum(map(bool, faults)), faults.count(None)
    _, failed, missed = total = tuple(map(sum, zip(*counts.values(), strict=True)))
    for kind, row in {"": ("passed", "failed", "not reached"), **counts, "all": total}.items():
        print(f"{kind:36}" + "".join(f"{cell:>13}" for cell in row))
    print(f"{time.time() - run.log.started:.0f} s")
    return not (failed or missed)


if __name__ == "__main__":
    sys.exit(main())

"""Checks generated programs against eager.

python -m tests.generated.search --programs 20000 --jobs 16
python -m tests.generated.search --show 1234 --shrink
"""

import argparse
import dataclasses
import functools
import gc
import hashlib
import multiprocessing
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from tests.generated.checking import check, runnable, shrunk
from tests.generated.comparison import Mismatch
from tests.generated.inputs import values
from tests.generated.program import SEEDS_OF_ONE_SIZE, Program
from tests.generated.recording import input_names, record, source


@dataclass
class Trial:
    seed: int
    program: Program
    digest: bytes  # of the source, and of the inputs' shapes and types
    lowered: bool = False
    raised: bool = False
    failure: str = ""
    smallest: Program | None = None  # the simplest program found that fails alike
    seconds: float = 0

    @property
    def kinds(self):
        return " and ".join((self.smallest or self.program).kinds) or "plain"

    def __str__(self):
        return f"seed {self.seed} [{self.kinds}] {self.failure[:300]}\n    {self.smallest or self.program.hazards}"


def listing(program, module):
    given = values(program, 0)
    inputs = [
        f"# {name}: {given[name].dtype} {list(given[name].shape)}" for name in input_names(module) if name in given
    ]
    return "\n".join([*inputs, source(module)])


def run(seed, shrink=False):
    start = time.process_time()
    program, module = runnable(seed)
    trial = Trial(seed, program, hashlib.sha256(listing(program, module).encode()).digest())
    try:
        trial.lowered, trial.raised = check(program, module, seed + 1)
    except Mismatch as mismatch:
        trial.failure = str(mismatch)
        trial.smallest = shrunk(program, seed + 1, mismatch.symptom) if shrink else None
    except Exception as error:
        trial.failure = f"the check failed: {error!r}"
    trial.seconds = time.process_time() - start
    return trial


def summary(trials):
    def tracer(program):
        return "Dynamo with symbolic sizes" if program.dynamic else "Dynamo" if program.dynamo else "recording"

    def lowered(groups_of):
        totals = Counter(group for trial in trials for group in groups_of(trial.program))
        done = Counter(group for trial in trials if trial.lowered for group in groups_of(trial.program))
        return ", ".join(f"{group} {done[group]}/{total}" for group, total in sorted(totals.items()))

    failed = [trial for trial in trials if trial.failure]
    symptoms, kinds = Counter(trial.failure.split(":")[0] for trial in failed), Counter(trial.kinds for trial in failed)
    return "\n".join([
        f"{len(trials)} programs, {len({trial.digest for trial in trials})} distinct, "
        f"{sum(trial.lowered for trial in trials)} lowered and right, {sum(trial.raised for trial in trials)} raise as "
        f"eager does; {sum(trial.seconds for trial in trials) / max(len(trials), 1):.2f} CPU seconds each",
        f"lowered, by subject: {lowered(lambda p: [p.subject])}",
        f"  by dtype: {lowered(lambda p: [p.precision])}",
        f"  by kernels: {lowered(lambda p: [p.kernels])}",
        f"  by tracer: {lowered(lambda p: [tracer(p)])}",
        f"  by kind: {lowered(lambda p: p.kinds or ['plain'])}",
        f"{len(failed)} failures" + (f", by symptom {dict(symptoms)}, by kind {dict(kinds)}" if failed else ""),
    ])  # fmt: skip


def _run_until(deadline, shrink, seeds):
    # Left to itself, the collector walks all of torch and its growing caches, again and again.
    gc.disable()
    trials = [run(seed, shrink) for seed in seeds if time.time() < deadline]
    gc.collect()
    gc.freeze()
    return trials


def search(first_seed, programs, jobs, seconds, listed, shrink):
    seeds, deadline, trials, failed = range(first_seed, first_seed + programs), time.time() + seconds, [], []
    chunks = [seeds[start : start + SEEDS_OF_ONE_SIZE] for start in range(0, programs, SEEDS_OF_ONE_SIZE)]
    gc.freeze()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        for chunk in pool.map(functools.partial(_run_until, deadline, shrink), chunks):
            trials += chunk
            for trial in (trial for trial in chunk if trial.failure):
                failed.append(trial)
                if len(failed) <= listed:
                    print(trial, flush=True)
    print(summary(trials))
    return not failed


def show(seed, shrink, dynamo):
    program, _ = runnable(seed)
    program, passed = dataclasses.replace(program, dynamo=program.dynamo or dynamo), True
    try:
        check(program, seed=seed + 1)
    except Mismatch as mismatch:
        passed = False
        traceback.print_exception(mismatch, limit=-4 if mismatch.__cause__ else 0)
        program = shrunk(program, seed + 1, mismatch.symptom) if shrink else program
    print(f"# seed {seed} {'passes' if passed else 'fails'}: {program}", listing(program, record(program)), sep="\n")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this time")
    parser.add_argument("--listed", type=int, default=25, help="the most failures to list")
    parser.add_argument("--show", type=int, nargs="+", metavar="SEED", help="check these seeds and print their source")
    parser.add_argument("--shrink", action="store_true", help="simplify each failing program, which is slow")
    parser.add_argument("--dynamo", action="store_true", help="with --show, always go through Dynamo")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if options.show:
        passed = all([show(seed, options.shrink, options.dynamo) for seed in options.show])
    else:
        passed = search(
            options.first_seed, options.programs, options.jobs, options.seconds, options.listed, options.shrink
        )
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()

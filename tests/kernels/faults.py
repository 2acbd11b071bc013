"""Plants small faults in the kernels, one at a time and in a temporary copy, to show that the tests find them.

python -m tests.kernels.faults            the portable kernels, in the interpreter, against tests that CI runs
python -m tests.kernels.faults --hopper   the Hopper kernels, on an sm_90 card
python -m tests.kernels.faults NAME ...   only these faults
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]


class Fault(NamedTuple):
    file: str  # in `kernels/`
    right: str
    wrong: str
    tests: str  # which should find it

    @property
    def path(self):
        return Path("kernels", self.file)


_ATTENTION = "tests/kernels/test_attention.py"
_WRITES = "tests/kernels/test_kv_update.py"
_INDEXER = "tests/kernels/test_indexer.py"
_EXPERTS = "tests/parallel/test_moe_op.py"
_HOPPER = "tests/kernels/test_hopper.py"
_RAMPS = f"{_HOPPER}::test_every_visible_key_is_read_once"
PORTABLE = {
    "long-sequence-loses-its-last-key": Fault(
        "steps/softmax.py", "< visible.end[:, None]", "< (visible.end - (visible.end > 1024))[:, None]", _ATTENTION
    ),
    "later-tiles-read-the-page-before": Fault(
        "portable/attention.py", "first_key + spec.keys, tile + 1", "first_key - 1 + spec.keys, tile + 1", _ATTENTION
    ),
    "values-are-not-rescaled": Fault("portable/attention.py", "acc * rescale[:, None]", "acc", _ATTENTION),
    "merge-does-not-rescale-earlier-groups": Fault(
        "portable/merge.py", "merged * rescale[:, None]", "merged", _ATTENTION
    ),
    "merge-takes-another-splits-peak": Fault("portable/merge.py", "+ half + 2 * AHEAD", "+ half", _ATTENTION),
    "write-skips-slot-0": Fault("portable/cache_writes.py", "(slot >= 0)", "(slot > 0)", _WRITES),
    "write-rounds-scales-to-nearest": Fault("portable/cache_writes.py", "+ 0x7FFFFF)", "+ 0x400000)", _WRITES),
    "indexer-drops-the-last-head": Fault("portable/indexer.py", "head < spec.heads", "head < spec.heads - 1", _INDEXER),
    "top-k-misplaces-the-last-tie": Fault(
        "steps/selection.py", "last_tie < word_start", "last_tie <= word_start", _INDEXER
    ),
    "expert-loses-its-last-sorted-row": Fault(
        "portable/experts.py", "pair, first + lane < end,", "pair, first + lane < end - 1,", _EXPERTS
    ),
}
HOPPER = {
    "few-rows-loses-a-long-sequences-last-key": Fault(
        "hopper/few_rows.py",
        "* 64 + lane, stored)",
        "* 64 + lane + (tiles.high > 4096).to(gl.int32), stored)",
        f"{_RAMPS}[few rows, one sequence]",
    ),
    "latent-does-not-rescale-values": Fault(
        "hopper/latent.py",
        ".store(rescale)",
        ".store(rescale * 0 + 1)",
        "tests/kernels/test_hopper.py::test_scores_that_keep_rising",
    ),
    # Only this schedule gives the two halves of a row different peaks.
    "merge-takes-the-other-halfs-peak": Fault(
        "portable/merge.py", "(first_column >= spec.width // 2)", "(first_column > spec.width // 2)", _HOPPER
    ),
    "prefill-reads-the-first-values-again": Fault(
        "hopper/prefill_supply.py",
        "step + 1, row",
        "step + 1, row - 2 * spec.keys * (tile == 2).to(gl.int32)",
        f"{_RAMPS}[prefill, no split]",
    ),
}
FAULTS = PORTABLE | HOPPER


def first_failure(copy, tests, on_card):
    """The first of `tests` whose assertion fails. A kernel that does not build or run proves nothing about them."""
    selection = ["-m", "gpu"] if on_card else ["-m", "not slow and not gpu", "-k", "interpret"]
    command = [sys.executable, "-m", "pytest", "-qx", "-rf", "--tb=line", *selection, tests]
    done = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    if done.returncode == pytest.ExitCode.OK and " passed" in done.stdout:
        return None
    failed = re.search(r"^FAILED (.+?)( - .*)?$", done.stdout, re.MULTILINE)
    if not failed or not re.search(r"AssertionError|: assert ", done.stdout):
        raise RuntimeError(f"{tests} did not run to a verdict:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return failed[1]


def finder_of(name):
    """The test that fails with the fault and passes without it, or None."""
    fault, on_card = FAULTS[name], name in HOPPER
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("ir", "kernels", "latentc", "lowering", "passes", "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder), symlinks=True)
        shutil.copy(ROOT / "pyproject.toml", copy)
        Path(copy, fault.path).write_text((ROOT / fault.path).read_text().replace(fault.right, fault.wrong))
        finder = first_failure(copy, fault.tests, on_card)
    if finder and first_failure(ROOT, finder, on_card):
        raise RuntimeError(f"{finder} fails without the fault too")
    return finder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FAULTS))
    parser.add_argument("--hopper", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.names) - FAULTS.keys():
        parser.error(f"there is no fault called {min(unknown)}")
    survivors = 0
    for name in given.names or (HOPPER if given.hopper else PORTABLE):
        finder = finder_of(name)
        survivors += finder is None
        print(f"{name}: {f'found by {finder}' if finder else 'SURVIVED'}", flush=True)
    return survivors


if __name__ == "__main__":
    sys.exit(main())

"""Checks and times every kernel and model beside its peers, and draws the chart: python -m benchmarks [folder]"""

import argparse
import subprocess
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("build/benchmarks"), help="for the results")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    ops, models, calls, chart = (str(folder / name) for name in ("ops.json", "models.json", "calls.json", "speed.svg"))
    steps = [
        ["ops", "--batch-invariant", "--json", ops],
        ["models", "--json", models],
        ["whole_calls", "G1", "G2", "G3", "G4", "G5", "--json", calls],
        ["chart", ops, calls, chart],
    ]
    for module, *arguments in steps:
        if status := subprocess.call([sys.executable, "-m", f"benchmarks.{module}", *arguments]):
            sys.exit(status)
    print(f"the results and the chart are in {folder}")


if __name__ == "__main__":
    main()

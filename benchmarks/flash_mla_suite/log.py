"""The results so far, a line of JSON each, which several processes append to."""

import contextlib
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .cases import Case


@dataclass(frozen=True)
class Log:
    path: Path
    setting: str  # a pass on another device, or with other kernels, does not count
    started: float = field(default_factory=time.time)

    def add(self, case: Case, faults: list[str], measured: list[list[float]] | None = None) -> None:
        line = {"setting": self.setting, "time": time.time(), "case": repr(case), "faults": faults, "errors": measured}
        # A line starts with its break, so that one which a killed process left unfinished spoils no other.
        with self.path.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps(line)}".encode())

    def verdicts(self) -> dict[str, list[str]]:
        """The faults of each case that needs no further run. One that failed in an earlier run gets another."""
        lines: list[dict[str, Any]] = []
        for text in self.path.read_text().splitlines():
            with contextlib.suppress(json.JSONDecodeError):
                lines.append(json.loads(text))
        own = (line for line in lines if line["setting"] == self.setting)
        return {line["case"]: line["faults"] for line in own if not line["faults"] or line["time"] >= self.started}

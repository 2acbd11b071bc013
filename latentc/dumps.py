"""Writes the graph after each pass, the diffs, the generated kernels and the report."""

import difflib
import itertools
from collections.abc import Iterable
from pathlib import Path

from torch import fx

from .ir.printer import format_graph
from .kernels.source import Kernel
from .report import Report


class Dump:
    """One numbered folder for one graph. Earlier dumps, also of other processes, are never overwritten."""

    def __init__(self, root: Path) -> None:
        try:
            root.mkdir(parents=True, exist_ok=True)
            self.folder = _new_folder(root)
        except OSError as error:
            raise ValueError(f"latentc: cannot write to dump_dir {str(root)!r}: {error.strerror}") from None
        self._stages: list[tuple[str, str]] = []

    def graph(self, stage: str, graph: fx.Graph) -> None:
        name, text = f"{len(self._stages):02}_{stage}", format_graph(graph)
        self._write(f"{name}.txt", text)
        if self._stages and text != self._stages[-1][1]:
            earlier_name, earlier = self._stages[-1]
            diff = difflib.unified_diff(earlier.splitlines(True), text.splitlines(True), earlier_name, name)
            self._write(f"{name}.diff", "".join(diff))
        self._stages.append((name, text))

    def finish(self, report: Report, kernels: Iterable[Kernel]) -> None:
        self._write("report.txt", f"{report}\n")
        for kernel in kernels:
            self._write(f"kernels/{kernel.identifier}.py", kernel.source)

    def _write(self, name: str, text: str) -> None:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _new_folder(root: Path) -> Path:
    for number in itertools.count():
        try:
            (root / f"graph_{number:03}").mkdir()
        except FileExistsError:
            continue
        break
    return root / f"graph_{number:03}"

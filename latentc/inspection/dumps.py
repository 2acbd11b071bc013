"""Writes the graph after each pass, the diffs, the generated kernels, the report, and one page that links them."""

import contextlib
import itertools
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torch import fx

from ..ir.printer import lines_of
from ..kernels.source import Kernel
from .page import Row, Snapshot, render_page
from .report import Report


class Dump:
    """One numbered folder for one graph. Earlier dumps, also of other processes, are never overwritten."""

    def __init__(self, root: Path) -> None:
        try:
            root.mkdir(parents=True, exist_ok=True)
            self.folder = _new_folder(root)
        except OSError as error:
            raise ValueError(f"latentc: cannot write to dump_dir {str(root)!r}: {error.strerror}") from None
        self._stages: list[Snapshot] = []

    def graph(self, stage: str, graph: fx.Graph, kernels: Mapping[fx.Node, Sequence[Kernel]] | None = None) -> None:
        launched = kernels or {}
        rows = [Row(text, source, launched.get(node, ()) if node else ()) for text, source, node in lines_of(graph)]
        new = Snapshot(f"{len(self._stages):02}_{stage}", rows, self._stages[-1] if self._stages else None)
        self._stages.append(new)
        self._write(f"{new.name}.txt", "".join(f"{row.text}\n" for row in rows))
        if new.hunks:
            self._write(f"{new.name}.diff", new.unified_diff())
        for kernel in new.kernels:
            self._write(f"kernels/{kernel.identifier}.py", kernel.source)

    def finish(self, summary: str) -> None:
        self._write("report.txt", f"{summary}\n")
        self._write("index.html", render_page(self.folder.name, summary, self._stages))

    def _write(self, name: str, text: str) -> None:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def dumping(root: Path | None, report: Report) -> Iterator[Dump | None]:
    """The dump is finished even if the block raises, which is when it is needed most."""
    if root is None:
        yield None
        return
    dump = Dump(root)
    try:
        yield dump
    except Exception:
        dump.finish(traceback.format_exc())
        raise
    dump.finish("\n\n".join(filter(None, [str(report), report.failure, report.pipeline()])))


def _new_folder(root: Path) -> Path:
    for number in itertools.count():
        try:
            (root / f"graph_{number:03}").mkdir()
        except FileExistsError:
            continue
        break
    return root / f"graph_{number:03}"

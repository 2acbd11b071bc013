"""A dump as one HTML page, with no script and nothing to fetch."""

import difflib
import functools
import linecache
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jinja2

from ..ir.source import Source
from ..kernels.source import Kernel

# Lines shown on each side of a change, and of a line of the model.
_DIFF_CONTEXT, _SOURCE_CONTEXT = 3, 6


class Row(NamedTuple):
    text: str
    source: Source | None
    kernels: Sequence[Kernel]


class Hunk(NamedTuple):
    header: str
    rows: list[tuple[str, Row]]  # each with " ", "-" or "+"


@dataclass
class Snapshot:
    """The graph after one pass."""

    name: str
    rows: list[Row]
    earlier: "Snapshot | None"

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(kernel for row in self.rows for kernel in row.kernels))

    @functools.cached_property
    def hunks(self) -> list[Hunk]:
        if self.earlier is None:
            return []
        old, new = self.earlier.rows, self.rows
        texts = [row.text for row in old], [row.text for row in new]
        if texts[0] == texts[1]:
            return []
        hunks = []
        for group in difflib.SequenceMatcher(None, *texts).get_grouped_opcodes(_DIFF_CONTEXT):
            rows = []
            for kind, old_start, old_end, new_start, new_end in group:
                rows += [("-", row) for row in old[old_start:old_end] if kind != "equal"]
                rows += [(" " if kind == "equal" else "+", row) for row in new[new_start:new_end]]
            (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
            header = f"@@ -{old_start + 1},{old_end - old_start} +{new_start + 1},{new_end - new_start} @@"
            hunks.append(Hunk(header, rows))
        return hunks

    def count(self, sign: str) -> int:
        return sum(given == sign for hunk in self.hunks for given, _ in hunk.rows)

    def unified_diff(self) -> str:
        assert self.earlier is not None
        lines = [f"--- {self.earlier.name}.txt", f"+++ {self.name}.txt"]
        for hunk in self.hunks:
            lines += [hunk.header, *(sign + row.text for sign, row in hunk.rows)]
        return "\n".join(lines) + "\n"


def render_page(title: str, summary: str, stages: Sequence[Snapshot]) -> str:
    files = _excerpts(dict.fromkeys(row.source for stage in stages for row in stage.rows if row.source))
    numbers = {file: number for number, file in enumerate(files)}
    template = (Path(__file__).parent / "page.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return page.render(title=title, summary=summary, stages=stages, files=files, numbers=numbers)


def _excerpts(sources: Iterable[Source]) -> dict[str, dict[int, str]]:
    """By file and number, the lines around each source. Of a file that is gone, only the traced lines are known."""
    files: dict[str, dict[int, str]] = {}
    for file, line, code in sources:
        lines = files.setdefault(file, {})
        for number in range(max(1, line - _SOURCE_CONTEXT), line + _SOURCE_CONTEXT + 1):
            if text := linecache.getline(file, number):
                lines[number] = text.rstrip()
        lines.setdefault(line, code)
    return {file: dict(sorted(lines.items())) for file, lines in files.items()}

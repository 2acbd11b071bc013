"""What the backend did with each graph."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import fx

from ..ir import MlaAttention, bind
from ..ir.printer import format_value
from ..ir.source import module_of, place_of
from ..lowering import Preview
from ..passes import STAGES, Declined, PassRun

_RUNS_ON = {
    "triton": "generated Triton kernels",
    "interpret": "generated Triton kernels, in the interpreter",
    "reference": "the plain-PyTorch reference, not on Triton kernels",
}
_SHOWN = ("q", "latent", "latent_cache", "key_cache", "value_cache", "indices", "hidden", "gate_weight")


@dataclass(frozen=True)
class Rewrite:
    op: str
    source: str
    shapes: str
    runs_on: str
    form: str | None  # "auto" where each call's sizes decide
    module: str = field(compare=False)
    preview: Preview = field(compare=False, repr=False)

    @classmethod
    def of(cls, node: fx.Node) -> "Rewrite":
        op = bind(node)
        shown = [f"{name} {format_value(tensor)}" for name, tensor in op.tensors().items() if name in _SHOWN]
        form = op.form if isinstance(op, MlaAttention) else None
        return cls(op.counted_as, place_of(node), ", ".join(shown), op.kernels, form, module_of(node), Preview(op))

    @functools.cached_property
    def kernels(self) -> tuple[str, ...]:
        """Those that run at the sizes of the call that was compiled."""
        return () if self.runs_on == "reference" else tuple(kernel.identifier for kernel in self.preview.kernels())

    @property
    def title(self) -> str:
        return self.op + {None: "", "auto": ", form chosen by length"}.get(self.form, f", {self.form} form")


@dataclass
class Report:
    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: str = ""  # the traceback, if tracing or a pass failed and the whole graph went to Inductor
    unfused: list[Declined] = field(default_factory=list)  # fusions that declined
    passes: list[PassRun] = field(default_factory=list)

    @property
    def ops(self) -> Counter[str]:
        return Counter(rewrite.op for rewrite in self.rewrites)

    def pipeline(self) -> str:
        """Each pass that ran, under its stage: its matches, its time, and why it stands there."""
        known = [(stage, each.__name__, why) for stage in STAGES for each, why in stage.passes.items()]
        lines, at, heading = [], 0, None
        for run in self.passes:
            # One pass stands in two stages, so the search goes on from the last.
            places = [place % len(known) for place in range(at, at + len(known))]
            place = next((place for place in places if known[place][1] == run.name), None)
            stage, _, why = (heading, "", "") if place is None else known[place]
            lines += [f"{stage.name}: afterwards, {stage.afterwards}"] if stage and stage is not heading else []
            matches = "?" if run.matches is None else run.matches
            lines.append(f"  {run.name:24} {matches:>5} matches {1000 * run.seconds:7.1f} ms  {why}".rstrip())
            at, heading = at if place is None else place + 1, stage
        return "\n".join(lines)

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {op}" for op, count in self.ops.items())
        lines = [f"latentc rewrote: {counts}" if counts else "latentc rewrote nothing; Inductor compiles it as it is"]
        for (rewrite, kernels), count in Counter((rewrite, rewrite.kernels) for rewrite in self.rewrites).items():
            lines += [f"  {count} x {rewrite.title}, from {rewrite.source}", f"      {rewrite.shapes}"]
            lines += [f"      kernels: {', '.join(kernels)}"] if kernels else []
        for runs_on in dict.fromkeys(rewrite.runs_on for rewrite in self.rewrites):
            lines.append(f"  These ops run on {_RUNS_ON[runs_on]}.")
        lines += [f"  declined, {count} x {declined}" for declined, count in Counter(self.declined).items()]
        lines += [f"  not fused, {count} x {unfused}" for unfused, count in Counter(self.unfused).items()]
        lines += [f"  note: {note}" for note in dict.fromkeys(self.notes)]
        return "\n".join(lines)


_recordings: dict[int, list[Report]] = {}


@contextlib.contextmanager
def record() -> Iterator[list[Report]]:
    """Collects one `Report` for each graph that is compiled inside the block, by any thread."""
    reports: list[Report] = []
    _recordings[id(reports)] = reports
    try:
        yield reports
    finally:
        del _recordings[id(reports)]


def publish(report: Report) -> None:
    for recording in list(_recordings.values()):
        recording.append(report)

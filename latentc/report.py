"""What the backend did with each graph."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from .ir import bind
from .ir.printer import format_value
from .ir.source import source_of
from .lowering import LoweredOp
from .passes import Declined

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
    kernels: tuple[str, ...]

    @classmethod
    def of(cls, lowered: LoweredOp) -> "Rewrite":
        op = bind(lowered.node)
        shown = [f"{name} {format_value(tensor)}" for name, tensor in op.tensors().items() if name in _SHOWN]
        kernels = () if lowered.runs_on == "reference" else tuple(kernel.identifier for kernel in lowered.kernels)
        source = str(source_of(lowered.node) or "an unknown line")
        return cls(op.counted_as, source, ", ".join(shown), lowered.runs_on, lowered.form, kernels)


@dataclass
class Report:
    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ops(self) -> Counter[str]:
        return Counter(rewrite.op for rewrite in self.rewrites)

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {op}" for op, count in self.ops.items())
        lines = [f"latentc rewrote: {counts}" if counts else "latentc rewrote nothing; Inductor compiles it as it is"]
        for rewrite, count in Counter(self.rewrites).items():
            form = {None: "", "auto": ", form chosen by length"}.get(rewrite.form, f", {rewrite.form} form")
            lines += [f"  {count} x {rewrite.op}{form}, from {rewrite.source}", f"      {rewrite.shapes}"]
            lines += [f"      kernels: {', '.join(rewrite.kernels)}"] if rewrite.kernels else []
        for runs_on in dict.fromkeys(rewrite.runs_on for rewrite in self.rewrites):
            lines.append(f"  These ops run on {_RUNS_ON[runs_on]}.")
        lines += [f"  declined, {count} x {declined}" for declined, count in Counter(self.declined).items()]
        lines += [f"  note: {note}" for note in dict.fromkeys(self.notes)]
        return "\n".join(lines)


_recordings: list[list[Report]] = []


@contextlib.contextmanager
def record() -> Iterator[list[Report]]:
    """Collects one `Report` for each graph that is compiled inside the block."""
    reports: list[Report] = []
    _recordings.append(reports)
    try:
        yield reports
    finally:
        _recordings[:] = [recording for recording in _recordings if recording is not reports]


def publish(report: Report) -> None:
    for recording in list(_recordings):
        recording.append(report)

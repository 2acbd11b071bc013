"""Runs passes in order, verifying after each, and collects what they match and decline."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from torch import fx

from ..ir.source import module_of, place_of
from ..ir.verifier import VerificationError, verify
from .analysis.views import SCATTERS
from .graph import Decline, remove_dead_code
from .index_errors import LOOKUPS, keep_index_errors, settle_checks

# Ends the traceback of a pass that raised, which tells it from a graph that could not be traced.
CRASH_NOTE = "latentc crashed in the pass"


@dataclass(frozen=True)
class Declined:
    """Something that looked like a pattern of ours, and was left to Inductor."""

    what: str
    reason: str
    source: str  # the model's file and line
    module: str = field(default="", compare=False)  # its path in the model; layers that decline alike count as one

    @classmethod
    def at(cls, node: fx.Node, what: str, reason: str) -> "Declined":
        return cls(what, reason, place_of(node), module_of(node))

    def __str__(self) -> str:
        return f"{self.what} at {self.source}: {self.reason}"


@dataclass(frozen=True)
class PassRun:
    name: str
    matches: int | None  # None if the pass does not count them
    seconds: float  # with the clean-up after it


@dataclass
class Context:
    declined: list[Declined] = field(default_factory=list)
    unfused: list[Declined] = field(default_factory=list)  # these cost a launch or two, and raise no warning
    runs: list[PassRun] = field(default_factory=list)
    checked: bool = False  # whether the ops will check their values on any device

    def attempt(self, what: str, node: fx.Node) -> contextlib.AbstractContextManager[None]:
        """Records a `Decline` raised inside. Nodes added before it are unused, and are removed after the pass."""
        return _recording(self.declined, what, node)

    def fusing(self, what: str, node: fx.Node) -> contextlib.AbstractContextManager[None]:
        """The same for a fusion."""
        return _recording(self.unfused, what, node)


@contextlib.contextmanager
def _recording(record: list[Declined], what: str, node: fx.Node) -> Iterator[None]:
    try:
        yield
    except Decline as decline:
        record.append(Declined.at(node, what, str(decline)))


# A pass is a function that edits the graph in place, and returns its count of matches. Its name is the function's.
Pass = Callable[[fx.Graph, Context], int | None]


def run_passes(
    graph: fx.Graph,
    passes: Sequence[Pass],
    disable: Collection[str] = (),
    after_each: Callable[[str, fx.Graph], None] | None = None,
    checked: bool = False,
) -> Context:
    """With `checked`, an index that eager rejects is an error on any device."""
    context = Context(checked=checked)
    _clean_up(graph, checked, LOOKUPS | SCATTERS)
    for rewrite in passes:
        if rewrite.__name__ in disable:
            continue
        try:
            start, matches = time.perf_counter(), rewrite(graph, context)
            _clean_up(graph, checked, LOOKUPS)
            context.runs.append(PassRun(rewrite.__name__, matches, time.perf_counter() - start))
        except Exception as error:
            error.add_note(f"{CRASH_NOTE} {rewrite.__name__}")
            raise
        if after_each is not None:
            after_each(rewrite.__name__, graph)
        try:
            verify(graph)
        except VerificationError as error:
            raise VerificationError(f"after {rewrite.__name__}: {error}") from None
    return context


def _clean_up(graph: fx.Graph, checked: bool, indexing: frozenset[str]) -> None:
    keep_index_errors(graph, indexing)
    settle_checks(graph, checked)
    remove_dead_code(graph)

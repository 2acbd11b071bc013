"""Runs passes in order, verifying after each, and collects what they decline."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from torch import fx

from ..ir.source import module_of, place_of
from ..ir.verifier import VerificationError, verify
from .graph import Decline, remove_dead_code
from .index_errors import LOOKUPS, SCATTERS, keep_index_errors, settle_checks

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


@dataclass
class Context:
    declined: list[Declined] = field(default_factory=list)

    @contextlib.contextmanager
    def attempt(self, what: str, node: fx.Node) -> Iterator[None]:
        """Records a `Decline` raised inside. Nodes added before it are unused, and are removed after the pass."""
        try:
            yield
        except Decline as decline:
            self.declined.append(Declined.at(node, what, str(decline)))


# A pass is a function that edits the graph in place. Its name is the function's.
Pass = Callable[[fx.Graph, Context], None]


def run_passes(
    graph: fx.Graph,
    passes: Sequence[Pass],
    disable: Collection[str] = (),
    after_each: Callable[[str, fx.Graph], None] | None = None,
    checked: bool = False,
) -> Context:
    """With `checked`, an index that eager rejects is an error on any device."""
    context = Context()
    _clean_up(graph, checked, LOOKUPS | SCATTERS)
    for rewrite in passes:
        if rewrite.__name__ in disable:
            continue
        try:
            rewrite(graph, context)
            _clean_up(graph, checked, LOOKUPS)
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

"""Finds attention, indexers and experts that are recognisably in a model, and that no pass has lowered or declined.

All of this goes by likeness. It decides what a warning says, and never what runs.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import fx

from ...driver.retrace import example_inputs
from ...passes import Declined
from ..report import Report
from .attention import missed_attention
from .breaks import CompiledCall, Cut
from .experts import missed_experts
from .modules import hidden_attention, layers_beyond_the_limit, looping_experts, path_of_running_block
from .selection import missed_indexers, missed_selections

__all__ = ["Cut", "Search", "without_repeated_cuts"]

# What a disabled matcher leaves is no miss.
_FINDERS = {
    "match_moe": missed_experts,
    "match_sparse_attention": missed_selections,
    "match_attention": missed_attention,
    "match_indexer": missed_indexers,
}
_BLOCKS = {"mla_attention": "attention", "sparse_attention": "attention", "indexer_topk": "indexer", "moe": "experts"}


class Search:
    """For one of Dynamo's graphs, while the backend has it."""

    def __init__(self, module: fx.GraphModule, passes: Sequence[str]) -> None:
        self._call = CompiledCall(module)
        self._matchers = [name for name in passes if name in _FINDERS]
        self._has_weights = not any(isinstance(each, torch.Tensor) and each.is_meta for each in example_inputs(module))
        self._found: list[Declined] = []
        self._failures: list[str] = []

    def after_pass(self, name: str, graph: fx.Graph) -> None:
        if self._matchers[-1:] == [name]:
            self.look_in(graph)

    def look_in(self, graph: fx.Graph) -> None:
        with self._harmless():
            found = (miss for matcher in self._matchers for miss in _FINDERS[matcher](graph, self._call))
            self._found = list({(miss, miss.module): miss for miss in found}.values())

    def add_to(self, report: Report) -> None:
        with self._harmless():
            declined = [self._placed(each) for each in _merged(report.declined, self._found)]
            report.declined = without_repeated_cuts([*self._around(report), *declined])
        report.notes += self._failures

    def _around(self, report: Report) -> Iterator[Declined]:
        """Those in the rest of a call that graph breaks have cut."""
        call = self._call
        if call.any_break is not None and "match_attention" in self._matchers:
            yield from hidden_attention(call, call.any_break, self._has_weights)
        if call.any_break is not None and "match_moe" in self._matchers:
            yield from looping_experts(call)
        if call.break_before is not None:
            yield from layers_beyond_the_limit(
                call, call.break_before, {_BLOCKS[op] for op in report.ops if op in _BLOCKS}
            )

    def _placed(self, declined: Declined) -> Declined:
        """A piece of a block knows its modules only from the function that Dynamo resumed."""
        path = path_of_running_block(self._call, declined.what) if isinstance(declined, Cut) else None
        return declined if path is None else dataclasses.replace(declined, module=path)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        """The search reads a model's own objects, and whatever they raise must not cost the model its lowering."""
        try:
            yield
        except Exception as error:
            self._failures.append(f"the search for blocks that were not lowered failed: {error!r}")


def without_repeated_cuts(declined: Iterable[Declined]) -> list[Declined]:
    """Each piece of a block may show that it is cut."""
    first: dict[object, Declined] = {}
    for place, each in enumerate(declined):
        first.setdefault((each.what, each.module or each.culprit) if isinstance(each, Cut) else place, each)
    return list(first.values())


def _merged(declined: list[Declined], misses: list[Declined]) -> list[Declined]:
    """A pass knows best why it declined a block, unless the block was cut before the pass saw it."""
    cuts = {(miss.what, miss.source, miss.module) for miss in misses if isinstance(miss, Cut)}
    kept = [each for each in declined if (each.what, each.source, each.module) not in cuts]
    explained = [each for each in kept if each.what in _BLOCKS.values()]
    return kept + [
        miss
        for miss in misses
        if isinstance(miss, Cut) or not any(each.what == miss.what and _are_near(each, miss) for each in explained)
    ]


def _are_near(first: Declined, second: Declined) -> bool:
    """Whether they are in one module, or in two of one parent, as a router and its experts are."""
    outer, inner = sorted([first.module.split("."), second.module.split(".")], key=len)
    return outer[:-1] == inner[: len(outer) - 1] and not (outer[-1].isdecimal() and outer[-1] != inner[len(outer) - 1])

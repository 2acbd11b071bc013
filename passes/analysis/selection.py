"""Recognises a mask that marks listed keys."""

import dataclasses
from typing import NamedTuple

import torch
from torch import fx

from .access import Access, Axis, Index
from .arithmetic import look_exactly
from .biases import terms_of
from .conditions import Condition, emit_conditions
from .index_ranges import lies_within
from .marks import Marks, as_marks
from .materialise import Group, Materialiser
from .scores import Scores
from .tracer import Tracer
from .views import CASTS


class Selection(NamedTuple):
    """A key is visible only if `marks` has it. `node` holds the marks."""

    marks: Marks
    indices: Access
    node: fx.Node

    @property
    def axes(self) -> set[Axis]:
        return self.indices.axes | (self.marks.counts.axes if self.marks.counts else set())


def take_selection(tracer: Tracer, scores: Scores, key: tuple[Axis, ...]) -> tuple[Selection, Scores] | None:
    """The first such mask in `scores`, and `scores` without it."""
    for condition in scores.conditions:
        access, truth = _tested_for_zero(tracer, condition)
        marks = as_marks(tracer, access)
        if marks is None or bool(marks.background) == truth or bool(marks.foreground) != truth:
            continue
        selection = Selection(marks, tracer.look(marks.scatter.indices), access.node)
        if marks.scatter.position.terms == Index.over(key).terms and selection.axes.isdisjoint(key):
            rest = tuple(other for other in scores.conditions if other != condition)
            return selection, dataclasses.replace(scores, conditions=rest)
    return None


def marks_that_select_nothing(tracer: Tracer, scores: Scores) -> set[fx.Node]:
    """The masks in `scores` that mark the keys to hide, or that add to some keys' scores and leave the others."""
    tests = (_tested_for_zero(tracer, condition) for condition in scores.conditions)
    found = {
        test.node for test, truth in tests if (marks := as_marks(tracer, test)) and bool(marks.background) == truth
    }
    for term in terms_of(scores.bias):
        term = tracer.look(term)
        term = tracer.look(tracer.argument(term, term.node.args[0])) if tracer.computed_by(term) in CASTS else term
        if (marks := as_marks(tracer, term)) and marks.background >= 0:
            found.add(term.node)
    return found


def _tested_for_zero(tracer: Tracer, condition: Condition) -> Condition:
    """The same condition, on the numbers that a comparison with 0 has made a truth of."""
    test, truth = condition
    name, inputs = tracer.computed_by(test), test.node.args
    if test.dtype != torch.bool or name not in (*CASTS, "ne", "eq", "gt"):
        return condition
    tested = look_exactly(tracer, tracer.argument(test, inputs[0]))
    if name not in CASTS and tracer.constant(tracer.argument(test, inputs[1])) != 0:
        return condition
    if name == "gt" and not ((marks := as_marks(tracer, tested)) and marks.background >= 0 and marks.foreground >= 0):
        return condition
    return Condition(tested, truth != (name == "eq"))


def emit_indices(build: Materialiser, selection: Selection, *rows: Group) -> fx.Node:
    """The selected keys of each of `rows`. A place that selects none is negative."""
    marks, scatter = selection.marks, selection.marks.scatter
    indices = build.tensor(selection.indices, *rows, scatter.place)
    if scatter.wrap and not lies_within(build.tracer, selection.indices, scatter.size):
        indices = build.wrapped(indices, scatter.size)
    if marks.counts is not None:
        counts = emit_conditions(build, [Condition(marks.counts, marks.counts_if)], *rows, scatter.place)
        indices = build.where(counts, indices, -1)
    return indices if scatter.position.offset == 0 else build.sub(indices, scatter.position.offset)

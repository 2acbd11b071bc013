"""Recognises a tensor that holds one number at listed places, and another everywhere else."""

import math
from typing import NamedTuple

import torch

from .access import Access
from .arithmetic import as_branches, look_exactly
from .constants import held_in
from .scatters import Scatter, parse_scatter
from .tracer import Tracer
from .views import CASTS


class Choice(NamedTuple):
    """`if_true` where `test` holds, and `if_false` elsewhere."""

    test: Access
    if_true: float | None
    if_false: float | None


class Marks(NamedTuple):
    """A place is marked only if `counts` has the truth `counts_if` there. A count of marks is given as infinite."""

    scatter: Scatter
    background: float
    foreground: float
    counts: Access | None = None
    counts_if: bool = True


def as_marks(tracer: Tracer, access: Access) -> Marks | None:
    scatter = parse_scatter(tracer, access)
    if scatter is None or (background := tracer.constant(scatter.base)) is None:
        return None
    written = held_in(tracer.constant(scatter.source), access.dtype)
    counts, counts_if = None, True
    # Of several values that are set at one place any may stay, so there each must be a mark.
    if written is None and scatter.combination != "set" and isinstance(scatter.source, Access):
        choice = _as_choice(tracer, scatter.source)
        if choice is not None and background in choice[1:]:
            counts, counts_if = choice.test, choice.if_false == background
            written = choice.if_true if counts_if else choice.if_false
    if written is None:
        return None
    # Narrow integers could wrap round to 0.
    can_count = access.dtype == torch.bool or access.dtype.is_floating_point or access.dtype.itemsize >= 4
    stays = {
        "set": True,
        "amax": written > background,
        "amin": written < background,
        "sum": background == 0 and written == 1 and can_count,
    }
    if not stays.get(scatter.combination):
        return None
    return Marks(scatter, background, math.inf if scatter.combination == "sum" else written, counts, counts_if)


def _as_choice(tracer: Tracer, access: Access) -> Choice | None:
    access, types = look_exactly(tracer, access), [access.dtype]
    while access.dtype != torch.bool and tracer.computed_by(access) in CASTS:
        types.append(access.dtype)
        access = look_exactly(tracer, Access(access.node.all_input_nodes[0], access.index))
    if access.dtype == torch.bool:
        choice = Choice(access, 1.0, 0.0)
    elif (branches := as_branches(tracer, access)) is not None:
        test, *values = branches
        choice = Choice(tracer.look(test), *map(tracer.constant, values))
    else:
        return None
    for dtype in reversed([*types, access.dtype]):
        choice = Choice(choice.test, *(held_in(each, dtype) for each in choice[1:]))
    return choice

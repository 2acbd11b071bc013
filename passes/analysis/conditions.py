"""The conditions under which a key is visible, and the tensors of numbers that stand for one."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from ..graph import arguments
from .access import Access
from .arithmetic import MOST_STEPS, as_branches, look_exactly
from .constants import held_in
from .marks import as_marks
from .materialise import Group, Materialiser
from .tracer import Tracer
from .views import CASTS

_LOGIC = ("not", "and", "or", "mul", "eq", "ne", "masked_fill")


class Condition(NamedTuple):
    """A key is visible only where `access` is nonzero or, if not `truth`, where it is zero."""

    access: Access
    truth: bool = True


def conjuncts(tracer: Tracer, condition: Condition) -> Iterator[Condition]:
    """Simpler conditions that hold together exactly where `condition` does."""
    pending, seen, opened = [condition], set[Condition](), set[fx.Node]()
    while pending:
        access, truth = pending.pop()
        condition = Condition(look_exactly(tracer, access), truth)
        constant = tracer.constant(condition.access)
        if condition in seen or (constant is not None and bool(constant) == truth):
            continue
        seen.add(condition)
        # A node is opened once, because the paths to it may double with every step.
        parts = [] if condition.access.node in opened else _parts(tracer, condition)
        opened.add(condition.access.node)
        pending += reversed(parts)
        if not parts:
            yield condition


def _parts(tracer: Tracer, condition: Condition) -> list[Condition]:
    access, truth = condition
    name = tracer.computed_by(access).strip("_").removeprefix("bitwise_").removeprefix("logical_")
    if name not in _LOGIC or access.dtype != torch.bool:
        return []
    operands = [tracer.argument(access, argument) for argument in access.node.args]
    if all(isinstance(operand, Access) for operand in operands):
        if name == "not":
            return [Condition(operands[0], not truth)]
        if name in (("and", "mul") if truth else ("or",)):
            return [Condition(operand, truth) for operand in operands]
    if name in ("eq", "ne") and tracer.constant(operands[1]) == 0 and operands[0].dtype == torch.bool:
        return [Condition(operands[0], truth == (name == "ne"))]
    if name == "masked_fill" and tracer.constant(operands[2]) == float(not truth):
        return [Condition(operands[0], truth), Condition(operands[1], False)]
    return []


def as_two_valued(tracer: Tracer, access: Access) -> tuple[float, Condition] | None:
    """For a tensor that holds 0 and one other number: that number, and where the 0 is."""
    name, other = tracer.computed_by(access), None
    if name in ("tril", "triu"):
        other = tracer.constant(Access(access.node.all_input_nodes[0], access.index))
    elif (marks := as_marks(tracer, access)) is not None:
        other = marks.background if marks.foreground == 0 else None
    else:
        return _from_bool(tracer, access)
    return (other, Condition(access, False)) if other else None


def _from_bool(tracer: Tracer, access: Access) -> tuple[float, Condition] | None:
    """As in `1 - visible.float()` and `hidden * -1e9`."""
    for flips in range(MOST_STEPS):
        name = tracer.computed_by(access)
        if name not in (*CASTS, "mul", "rsub"):
            break
        first = tracer.look(tracer.argument(access, access.node.args[0]))
        other = tracer.constant(tracer.argument(access, access.node.args[1])) if name in ("mul", "rsub") else 1.0
        if name == "rsub" and other == 1 and arguments(access.node)["alpha"] == 1:
            access = first
            continue
        other = held_in(other, access.dtype)
        # An infinite factor makes NaN of the zeros.
        if name != "rsub" and first.dtype == torch.bool and other and math.isfinite(other):
            return (other, Condition(first, flips % 2 == 1)) if other == 1 or not flips else None
        break
    return None


def as_replaced(tracer: Tracer, access: Access) -> tuple[Access, Condition, float] | None:
    """For a tensor that is another with one number in some places: the other, where it is kept, and the number."""
    if (branches := as_branches(tracer, access)) is None:
        return None
    test, chosen, other = branches
    for kept, filled, truth in ((other, chosen, False), (chosen, other, True)):
        if isinstance(kept, Access) and (fill := held_in(tracer.constant(filled), access.dtype)) is not None:
            return kept, Condition(test, truth), fill
    return None


def as_zeroed(tracer: Tracer, access: Access) -> tuple[Access, Condition] | None:
    """The same where the number is 0, which a product with a mask gives too."""
    if (replaced := as_replaced(tracer, access)) is not None:
        return replaced[:2] if replaced[2] == 0 else None
    sides = [tracer.argument(access, side) for side in access.node.args] if tracer.computed_by(access) == "mul" else []
    for kept, mask in (sides, sides[::-1]) if sides and all(isinstance(side, Access) for side in sides) else ():
        if tracer.computed_by(mask := tracer.look(mask)) in CASTS:
            mask = Access(mask.node.all_input_nodes[0], mask.index)
        if mask.dtype == torch.bool and kept.dtype.is_floating_point:
            return kept, Condition(mask)
    return None


def emit_exactly(build: Materialiser, access: Access, *groups: Group) -> fx.Node:
    """`access`, broadcast where it can be, with any rounding that the tracer would skip."""
    return build.cast(build.tensor(access, *groups, broadcast=True), access.dtype)


def emit_conditions(build: Materialiser, conditions: Sequence[Condition], *groups: Group) -> fx.Node | None:
    """Where all of `conditions` hold, or None if there are none."""
    mask = None
    for access, truth in conditions:
        term = emit_exactly(build, access, *groups)
        term = build.cast(term, torch.bool) if truth else build.logical_not(term)
        mask = term if mask is None else build.logical_and(mask, term)
    return mask

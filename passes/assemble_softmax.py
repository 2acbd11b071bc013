"""A softmax that is spelt out with `exp` becomes a `softmax`. A sink in its denominator becomes one more logit."""

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .analysis.access import Access, Axis, Index, size_of
from .analysis.conditions import Condition, as_zeroed, conjuncts, emit_conditions
from .analysis.contraction import as_contraction
from .analysis.materialise import Materialiser
from .analysis.normalisers import Denominator, Reduction, as_denominator, as_maximum, as_reduction, is_negligible
from .analysis.scores import parse_mask
from .analysis.tracer import Tracer
from .analysis.views import CASTS, VIEWS
from .graph import Decline, Writes, arguments, descendants, is_pointwise, is_pure, is_tensor, op_name, shape, value
from .manager import Context

# Logits that differ by this much leave nothing of the smaller one's power, in any type.
_VANISHING = 2000


@dataclass(frozen=True)
class _Softmax:
    """Of `logits` at the keys that are `kept`, beside a `sink`. If `safe`, a row without keys gives zeros."""

    logits: Access
    kept: Condition | None = None
    sink: Access | float | None = None
    safe: bool = False
    floor: float | None = None  # one more sink, so far down that only rows below it notice


def assemble_softmax(graph: fx.Graph, context: Context) -> int:
    powers = [node for node in graph.nodes if op_name(node) == "exp"]
    if not powers:
        return 0
    inverses = (node for node in graph.nodes if op_name(node) == "reciprocal")
    products = {user for node in inverses for user in descendants(node, lambda user: op_name(user) in VIEWS | {"mul"})}
    quotients = [node for node in graph.nodes if op_name(node) in ("div", "true_divide") and not node.kwargs]
    writes, matches = Writes(graph), 0
    for node in sorted({*powers, *quotients, *(node for node in products if op_name(node) == "mul")}):
        if is_tensor(node) and value(node).is_floating_point() and shape(node):
            build = Materialiser(Tracer(node, writes))
            rewrite = _from_logarithms if op_name(node) == "exp" else _from_quotient
            # What is left here is found, with its reason, by the search for misses.
            with contextlib.suppress(Decline):
                if (weights := build.tracer.match(functools.partial(rewrite, build, node))) is not None:
                    build.replace(node, weights)
                    matches += 1
    return matches


def _from_logarithms(build: Materialiser, power: fx.Node) -> fx.Node | None:
    """As in `log_softmax(x).exp()` and `(x - x.logsumexp()).exp()`."""
    tracer, exponent = build.tracer, power.all_input_nodes[0]
    whole, dims = tracer.whole(exponent)
    if tracer.computed_by(whole) == "log_softmax":
        given = arguments(exponent)
        return build.softmax(given["self"], given["dim"]) if value(given["self"]).dtype == value(power).dtype else None
    logits, total = _unshifted(tracer, whole)
    if not isinstance(logits, Access) or total is None:
        return None
    readings: list[Any] = [(total, None)]
    if tracer.computed_by(total) == "logaddexp":
        sides = [tracer.argument(total, argument) for argument in total.node.args]
        readings = [sides, sides[::-1]]
    for inner, sink in readings:
        row = as_reduction(tracer, inner, ("logsumexp",))
        for dim, key in enumerate(dims) if row else ():
            if row and not total.varies_along(key) and row.covers(tracer, logits, key):
                return _emit(build, _Softmax(logits, sink=sink), Reduction(whole, key, dim), value(power).dtype)
    return None


def _from_quotient(build: Materialiser, quotient: fx.Node) -> fx.Node | None:
    """Powers over their sum, or their product with the values over it. The powers are then normalised first."""
    tracer = build.tracer
    whole, _ = tracer.whole(quotient, refinable=True)
    for numerator, divisor in _fractions(tracer, whole):
        denominator = as_denominator(tracer, divisor)
        if denominator is None or shape(numerator.node) != shape(quotient):
            continue
        total = denominator.total
        path = _path(tracer, total, numerator)
        if path is not None and (softmax := _as_softmax(tracer, denominator)) is not None:
            powers = total.terms.node
            weights = _emit(build, softmax, total, value(powers).dtype)
            copies = {powers: build.like(weights, powers) if path else weights}
            for node in path:
                args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: copies.get(source, source))  # noqa: B023
                copies[node] = build.call(node.target, *args, **kwargs)
            return copies[numerator.node]
    return None


def _fractions(tracer: Tracer, access: Access) -> list[tuple[Access, Access]]:
    if not all(map(is_tensor, access.node.args)):
        return []
    first, second = (tracer.argument(access, argument) for argument in access.node.args)
    if op_name(access.node) != "mul":
        return [(first, second)]
    readings = [(one, tracer.look(other)) for one, other in ((first, second), (second, first))]
    inverted = [(one, other) for one, other in readings if tracer.computed_by(other) == "reciprocal"]
    return [(one, tracer.argument(other, other.node.args[0])) for one, other in inverted]


def _path(tracer: Tracer, total: Reduction, numerator: Access) -> list[fx.Node] | None:
    """The nodes from the powers to `numerator`, if that is a row of them, or its product with something else."""
    powers, others = total.terms.node, []
    found = tracer.look(numerator)
    is_row = found.node is powers and found.at(total.dim, Index()) == total.terms.at(total.dim, Index())
    if not is_row:
        product = as_contraction(tracer, found)
        sides = [_before_cast(tracer, side) for side in (product.left, product.right)] if product else []
        others = [side.node for side in sides if product and not total.covers(tracer, side, product.summed)]
        if len(others) != 1 or not (product and product.summed and total.key):
            return None
    reached = {powers, *descendants(powers, lambda node: node < numerator.node)}
    needed = {numerator.node}
    for node in sorted(reached, reverse=True):
        needed.update(node.all_input_nodes if node in needed and node is not powers else ())
    path = sorted(reached & needed - {powers})
    is_repeatable = all(is_pure(node) and tracer.is_stable(node) for node in path)
    return path if is_repeatable and reached.isdisjoint(others) else None


def _before_cast(tracer: Tracer, operand: Access) -> Access:
    """Weights are rounded to the type of the values, whether before they are normalised or after."""
    rounds = tracer.computed_by(operand) in CASTS and operand.dtype.is_floating_point and operand.dtype.itemsize > 1
    return tracer.look(Access(operand.node.all_input_nodes[0], operand.index)) if rounds else operand


def _as_softmax(tracer: Tracer, denominator: Denominator) -> _Softmax | None:
    power, key = tracer.look(denominator.total.terms), denominator.total.key
    dtype, kept = power.dtype, None
    if (zeroed := as_zeroed(tracer, power)) is not None:
        power, kept = tracer.look(zeroed[0]), zeroed[1]
    if tracer.computed_by(power) != "exp":
        return None
    exponent = tracer.argument(power, power.node.args[0])
    logits, shift = _unshifted(tracer, exponent)
    top = as_maximum(tracer, shift)
    if top is None or not isinstance(logits, Access) or not top.row.covers(tracer, logits, key):
        logits, shift, top = exponent, None, None
    if shift is not None and shift.varies_along(key):
        return None

    sinks: list[Any] = []
    guarded = denominator.guarded
    for term in denominator.added:
        if isinstance(term, Access):
            sinks.append(_sink(tracer, tracer.look(term), shift))
        elif top is None or not is_negligible(term, dtype):
            # Beside a shift, any larger number would stand for a logit that moves with the maximum.
            sinks.append(math.log(term) if top is None and 0 < term < math.inf else None)
        else:
            guarded |= term > 0
    if len(sinks) > 1 or None in sinks or (top and any(other not in sinks for other in top.beside)):
        return None
    sink = next(iter(sinks), None)
    if not guarded:
        # Without the row's own maximum the powers may all vanish, or overflow. A model that mends that NaN must get it.
        is_plain_maximum = top is not None and top.floor == -math.inf and kept is None
        return _Softmax(logits, kept, sink) if is_plain_maximum or not _tests_for_nan(tracer.anchor) else None

    # A guard does nothing only if the largest power is 1, or if all are 0.
    if top is None or (kept and not set(conjuncts(tracer, kept)) <= set(parse_mask(tracer, logits).conditions)):
        return None
    limits, floor = torch.finfo(dtype), None
    if top.floor > limits.min:
        if not -top.floor * limits.eps > _VANISHING:
            return None
        # Rows below the floor get no weight, as beside a sink that lies just under it.
        floor = top.floor * (1 + limits.eps)
    return _Softmax(logits, kept, sink, top.finite or top.floor > -math.inf or kept is not None, floor)


def _tests_for_nan(quotient: fx.Node) -> bool:
    reached = descendants(quotient, lambda node: op_name(node) in VIEWS or is_pointwise(node))
    return any(op_name(node) in ("nan_to_num", "isnan", "isfinite") for node in reached)


def _unshifted(tracer: Tracer, access: Access) -> tuple[Any, Access | None]:
    """`access` as something less a tensor, if it is that."""
    access = tracer.look(access)
    name = tracer.computed_by(access)
    if name == "neg":
        return 0.0, tracer.look(tracer.argument(access, access.node.args[0]))
    if name in ("sub", "rsub") and arguments(access.node)["alpha"] == 1:
        sides = [tracer.argument(access, argument) for argument in access.node.args[:2]]
        kept, shift = sides if name == "sub" else sides[::-1]
        if isinstance(shift, Access):
            return tracer.look(kept) if isinstance(kept, Access) else tracer.constant(kept), tracer.look(shift)
    return access, None


def _sink(tracer: Tracer, term: Access, shift: Access | None) -> Access | float | None:
    """The logit whose power `term` is, under the same shift as the others."""
    if tracer.computed_by(term) != "exp":
        return None
    exponent = tracer.look(tracer.argument(term, term.node.args[0]))
    if shift is None:
        return exponent
    logit, own_shift = _unshifted(tracer, exponent)
    return logit if own_shift == shift else None


def _emit(build: Materialiser, softmax: _Softmax, row: Reduction, dtype: torch.dtype) -> fx.Node:
    """The weights, in the shape of the tensor that `row` runs over."""
    groups = [_spanned_by(build.tracer, *pair) for pair in zip(row.terms.index, shape(row.terms.node), strict=True)]
    sink, dim = softmax.sink, row.dim
    dtype = torch.promote_types(dtype, sink.dtype) if isinstance(sink, Access) else dtype
    logits = build.cast(build.tensor(softmax.logits, *groups), dtype)
    if softmax.kept is not None:
        logits = build.where(emit_conditions(build, [softmax.kept], *groups), logits, -math.inf)
    groups[dim], columns = [], [logits]
    for extra in (each for each in (sink, softmax.floor) if each is not None):
        if isinstance(extra, Access):
            columns.append(build.cast(build.tensor(extra, *groups), dtype))
        else:
            number = build.full([1] * len(groups), extra, dtype=dtype, device=value(logits).device)
            columns.append(build.expand(number, [size_of(group) for group in groups]))
    normalise = build._safe_softmax if softmax.safe else build.softmax
    if len(columns) == 1:
        return normalise(logits, dim)
    return build.slice(normalise(build.cat(columns, dim), dim), dim, 0, size_of(row.key))


def _spanned_by(tracer: Tracer, index: Index, size: Any) -> list[Axis]:
    axes = [axis for axis, _ in sorted(index.terms, key=lambda term: -tracer.prover.example(term[1]))]
    if index != Index.over(axes) or not tracer.prover.equal(size_of(axes), size):
        raise Decline("only some of its powers are normalised")
    return axes

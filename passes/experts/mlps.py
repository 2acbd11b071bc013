"""Recognises the arithmetic of one gated MLP, routed or shared, in any layout of its weights."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from ..analysis.access import Access, Axis, Index, size_of
from ..analysis.arithmetic import scaled
from ..analysis.contraction import as_contraction
from ..analysis.tracer import Tracer
from ..graph import Decline, arguments, is_tensor

Axes = tuple[Axis, ...]
_MOST_FACTORS = 6


class MlpProjection(NamedTuple):
    source: Access
    weight: Access
    depth: Axes


class Factors(NamedTuple):
    """A product: of a number, of tensors that vary along some axes, and of tensors that do not."""

    number: float
    varying: list[Access]
    constant: list[Access]


def factors_of(tracer: Tracer, access: Access, along: Axes) -> Factors:
    """Those that do not vary are left whole."""
    number, varying, constant, pending = 1.0, list[Access](), list[Access](), [tracer.look(access)]
    while pending:
        part = pending.pop()
        if along and not part.varies_along(along):
            constant.append(part)
            continue
        multiplier, part = scaled(tracer, part)
        number *= multiplier
        is_product = tracer.computed_by(part) == "mul" and all(map(is_tensor, part.node.args))
        if is_product and part.dtype.is_floating_point and len(pending + varying + constant) < _MOST_FACTORS:
            pending += [tracer.look(tracer.argument(part, side)) for side in reversed(part.node.args)]
        else:
            varying.append(part)
    return Factors(number, varying, constant)


@dataclass
class Mlp:
    """`down(activation(gate(source)) * up(source))`. The accesses run over the axes `size` and `width`."""

    source: Access
    gate: Access
    up: Access
    down: Access
    size: Axes
    width: Axes
    activation: str
    limit: float | None
    row_factors: Factors = field(default_factory=lambda: Factors(1.0, [], []))  # of the down projection's input


def parse_mlp(tracer: Tracer, down: MlpProjection, size: Axes, project: Callable[[Access, Axes], MlpProjection]) -> Mlp:
    factors = factors_of(tracer, down.source, down.depth)
    if (factors.number != 1 or factors.constant) and down.source.dtype == torch.float16:
        raise Decline("a weight before its down projection may be what keeps that within fp16's range")
    gate, up, activation = _gated(tracer, factors.varying)
    gate, gate_range = _unclamped(tracer, gate)
    up, up_range = _unclamped(tracer, up)
    limit = gate_range[1]
    if gate_range[0] is not None or up_range != (limit and -limit, limit) or not (limit is None or 0 < limit < 1e38):
        raise Decline("it clamps its gate and up projections in a way that the op does not")
    parts = [project(part, down.depth) for part in (gate, up)]
    if any(len(part.depth) != 1 or size_of(part.depth) != size_of(size) for part in parts):
        raise Decline("its input and output differ in size")
    renamed = [[a.substitute({part.depth[0]: Index.over(size)}) for a in part[:2]] for part in parts]
    (source, gate_weight), (up_source, up_weight) = renamed
    if tracer.look(source) != tracer.look(up_source):
        raise Decline("its gate and up projections read different inputs")
    return Mlp(
        source, gate_weight, up_weight, down.weight, size, down.depth, activation, limit, factors._replace(varying=[])
    )


def _gated(tracer: Tracer, factors: list[Access]) -> tuple[Access, Access, str]:
    """The gate before its activation, the up projection, and that activation."""
    if len(factors) not in (2, 3):
        raise Decline("the input of its down projection is not an activated gate times an up projection")
    for activated, *others in itertools.permutations(factors):
        name = "silu" if tracer.computed_by(activated) == "sigmoid" else _activation(tracer, activated)
        gate = tracer.look(tracer.argument(activated, activated.node.args[0])) if name else None
        if name and gate and others[1:] == [gate] * (tracer.computed_by(activated) == "sigmoid"):
            return gate, others[0], name
    raise Decline("its activation is not SiLU, GELU or ReLU")


def _activation(tracer: Tracer, access: Access) -> str | None:
    name = tracer.computed_by(access)
    if name == "gelu":
        return "gelu_tanh" if arguments(access.node)["approximate"] == "tanh" else name
    return name if name in ("silu", "relu") else None


def _unclamped(tracer: Tracer, access: Access) -> tuple[Access, tuple[float | None, float | None]]:
    access = tracer.look(access)
    if tracer.computed_by(access) not in ("clamp", "clamp_max", "clip"):
        return access, (None, None)
    bounds = [arguments(access.node).get(name) for name in ("min", "max")]
    low, high = (None if bound is None else tracer.constant(bound) for bound in bounds)
    if [low, high].count(None) != bounds.count(None):
        raise Decline("it clamps to a tensor")
    return tracer.argument(access, access.node.args[0]), (low, high)


def parse_shared(tracer: Tracer, result: fx.Node, routed: Mlp, routed_tokens: Axes) -> Mlp:
    """An MLP that reads the routed experts' tokens, and whose result `[..., hidden size]` is in the same order."""
    access, (*leading, size) = tracer.whole(result)
    tokens = [axis for axes in leading for axis in axes]

    def project(output: Access, features: Axes) -> MlpProjection:
        product = as_contraction(tracer, output)
        operands = product and product.ordered_by(features)
        if not product or not operands or operands[0].varies_along(tokens):
            raise Decline("the other term is not an MLP without biases")
        return MlpProjection(operands[1], operands[0], product.summed)

    mlp = parse_mlp(tracer, project(access, size), size, project)
    ours, theirs = routed.source.substitute(dict.fromkeys(routed.size, Index.over(size))), mlp.source
    if len(routed_tokens) <= 1:
        ours = ours.substitute(dict.fromkeys(routed_tokens, Index.over(tokens)))
    elif len(tokens) == 1:
        theirs = theirs.substitute({tokens[0]: Index.over(routed_tokens)})
    elif [axis.size for axis in tokens] == [axis.size for axis in routed_tokens]:
        theirs = theirs.substitute({a: Index.over([b]) for a, b in zip(tokens, routed_tokens, strict=True)})
    if size_of(size) != size_of(routed.size) or tracer.look(ours) != tracer.look(theirs):
        raise Decline("the other term reads other tokens")
    if mlp.activation != routed.activation or mlp.limit is not None or mlp.row_factors != (1, [], []):
        raise Decline("the other term has another activation")
    return mlp

"""Recognises the arithmetic of one gated MLP, routed or shared, in any layout of its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from ..analysis.access import Access, Axis, Index, size_of
from ..analysis.contraction import as_contraction
from ..analysis.tracer import Tracer
from ..graph import Decline, arguments, is_tensor

Axes = tuple[Axis, ...]


class MlpProjection(NamedTuple):
    source: Access
    weight: Access
    depth: Axes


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


def parse_mlp(tracer: Tracer, down: MlpProjection, size: Axes, project: Callable[[Access, Axes], MlpProjection]) -> Mlp:
    product = tracer.look(down.source)
    if tracer.computed_by(product) != "mul" or not all(map(is_tensor, product.node.args)):
        raise Decline("the input of its down projection is not an activated gate times an up projection")
    factors = [tracer.look(tracer.argument(product, factor)) for factor in product.node.args]
    gate, up = sorted(factors, key=lambda factor: _activation(tracer, factor) is None)
    activation = _activation(tracer, gate)
    if activation is None:
        raise Decline("its activation is not SiLU, GELU or ReLU")
    gate, gate_range = _unclamped(tracer, tracer.argument(gate, gate.node.args[0]))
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
    return Mlp(source, gate_weight, up_weight, down.weight, size, down.depth, activation, limit)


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
    renaming = dict.fromkeys(routed_tokens, Index.over(tokens)) | dict.fromkeys(routed.size, Index.over(size))
    same_size = size_of(size) == size_of(routed.size)
    if not same_size or tracer.look(routed.source.substitute(renaming)) != tracer.look(mlp.source):
        raise Decline("the other term reads other tokens")
    if mlp.activation != routed.activation or mlp.limit is not None:
        raise Decline("the other term has another activation")
    return mlp

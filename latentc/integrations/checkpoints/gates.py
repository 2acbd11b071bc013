"""Finds out, by tracing it, what an experts module does between its projections."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ...passes.analysis.access import Access
from ...passes.analysis.contraction import as_contraction
from ...passes.analysis.tracer import Tracer
from ...passes.experts.mlps import Axes, MlpProjection, parse_mlp
from ...passes.graph import Decline, Writes


def activation_of(experts: Any, width: int) -> tuple[str, float | None] | None:
    """The `moe` op's `activation` and `limit`, if it computes the same from a gate's rows followed by an up's."""

    def mlp(rows: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return torch.nn.functional.linear(experts._apply_gate(torch.nn.functional.linear(rows, gate_up)), down)

    examples = [torch.empty(shape, device="meta") for shape in ((2, 3), (2 * width, 3), (3, width))]
    graph = make_fx(mlp, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)(*examples).graph
    (result,) = graph.output_node().all_input_nodes
    tracer = Tracer(graph.output_node(), Writes(graph), rounding=examples[0].dtype)

    def project(output: Access, features: Axes) -> MlpProjection:
        product = as_contraction(tracer, output)
        if not product or not (operands := product.ordered_by(features)):
            raise Decline
        return MlpProjection(operands[1], operands[0], product.summed)

    access, (_, size) = tracer.whole(result)
    try:
        found = parse_mlp(tracer, project(access, size), size, project)
    except Decline:
        return None
    in_order = found.gate.index[0] == found.down.index[1] and found.up == found.gate.at(
        0, found.gate.index[0].plus(width)
    )
    return (found.activation, found.limit) if in_order else None

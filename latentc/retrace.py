"""From Dynamo's graph to pre-dispatch ATen, where SDPA, `linear` and in-place writes are still whole, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.fx.traceback import preserve_node_meta

from .ir import torch_internals as internals


class _WithoutGradients(PropagateUnbackedSymInts):
    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None if target is internals.SET_GRAD_ENABLED else super().call_function(target, args, kwargs)


def example_inputs(module: fx.GraphModule) -> list[Any]:
    return [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]


def needs_gradients(module: fx.GraphModule) -> bool:
    results = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    return any(isinstance(result, torch.Tensor) and result.grad_fn is not None for result in results)


def retrace(module: fx.GraphModule) -> fx.GraphModule:
    inputs = example_inputs(module)
    fake_mode = next(value.fake_mode for value in inputs if isinstance(value, torch.Tensor))
    with internals.outside_dynamo_tracing(), fake_mode, preserve_node_meta(), torch.no_grad():
        traced = make_fx(lambda *args: _WithoutGradients(module).run(*args), pre_dispatch=True)(*inputs)
    _tidy(traced, module.graph.find_nodes(op="placeholder"))
    return traced


def _tidy(traced: fx.GraphModule, originals: Sequence[fx.Node]) -> None:
    graph = traced.graph
    for node, original in zip(graph.find_nodes(op="placeholder"), originals, strict=True):
        node.name = node.target = original.name
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach_.default):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    for node in graph.find_nodes(op="get_attr"):
        constant = getattr(traced, node.target)
        if type(constant) is torch.Tensor and constant.numel() == 1 and not constant.is_meta:
            node.meta["literal"] = constant.item()


def put_back(traced: fx.GraphModule, module: fx.GraphModule) -> None:
    """Replaces the body of `module`. Its own placeholders stay: they mark the static inputs that CUDA graphs need."""
    graph = module.graph
    modes = [node.args for node in graph.find_nodes(op="call_function", target=internals.SET_GRAD_ENABLED)]
    inputs = dict(zip(traced.graph.find_nodes(op="placeholder"), graph.find_nodes(op="placeholder"), strict=True))
    for node in reversed(graph.nodes):
        if node.op != "placeholder":
            graph.erase_node(node)
    for node in traced.graph.find_nodes(op="get_attr"):
        constant = getattr(traced, node.target)
        node.target = f"latentc{node.target}"
        if isinstance(constant, torch.Tensor):
            module.register_buffer(node.target, constant)
        else:
            setattr(module, node.target, constant)

    # No result needs gradients, so the whole body runs without them. The mode it leaves behind stays the same.
    switches = torch.is_grad_enabled() or modes
    if switches:
        graph.call_function(internals.SET_GRAD_ENABLED, (False,))
    results = graph.graph_copy(traced.graph, inputs)
    if switches:
        graph.call_function(internals.SET_GRAD_ENABLED, modes[-1] if modes else (True,))
    graph.output(results)
    module.recompile()

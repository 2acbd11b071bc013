"""From Dynamo's graph to pre-dispatch ATen, where SDPA, `linear` and in-place writes are still whole, and back."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.fx.traceback import preserve_node_meta

from ..ir import torch_internals as internals
from ..ir.source import note_module
from .shared_inputs import guard_shared_memory

aten = torch.ops.aten
_DROPOUTS = (torch.nn.functional.dropout, torch.dropout, aten.dropout, aten.dropout.default)
_VIEWS_IN_PLACE = frozenset({
    "t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_", "set_", "resize_",
    "resize_as_",
})  # fmt: skip


class _ForInference(PropagateUnbackedSymInts):
    """Runs Dynamo's graph under the tracer, without gradients."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._inputs = {id(argument) for argument in args}
        with contextlib.ExitStack() as self._regions:
            return super().run(*args, **kwargs)

    def run_node(self, node: fx.Node) -> Any:
        # Dynamo's own trace has changed the example already, so its first shape is lost.
        if _changes_view(node) and id(self.env[node.all_input_nodes[0]]) in self._inputs:
            raise NotImplementedError(f"{_name_of(node)} changes the shape or the memory of an input")
        result, example = super().run_node(node), node.meta.get("example_value")
        # The passes build on the traced types, so a wrong one would be a wrong answer.
        if isinstance(result, torch.Tensor) and isinstance(example, torch.Tensor) and result.dtype != example.dtype:
            raise NotImplementedError(f"{node.name} is {example.dtype} for Dynamo, but {result.dtype} traced again")
        return result

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is internals.SET_GRAD_ENABLED:
            return None
        if target is internals.GET_DATA:
            return args[0].detach()
        # Eager returns the argument itself, and a later write goes to both. Traced, it would be a copy.
        if target in _DROPOUTS and _drops_nothing(*args, **kwargs):
            return args[0] if args else kwargs["input"]
        if target is internals.CHECKPOINT:
            return type(self)(args[0]).run(*args[1:])
        # The tracer would record these two without running them, and so trace the region in the wrong types.
        if target is internals.ENTER_AUTOCAST:
            region = self._regions.enter_context(contextlib.ExitStack())
            region.enter_context(torch.autocast(*args))
            return region
        if target is internals.EXIT_AUTOCAST:
            return args[0].close()
        if getattr(target, "__name__", "").startswith("set_autocast"):
            raise NotImplementedError(f"the trace would lose {target.__name__}; use torch.autocast")
        return super().call_function(target, args, kwargs)


def _drops_nothing(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, train: Any = True) -> bool:
    return training is False or train is False or (isinstance(p, (int, float)) and p == 0)


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _changes_view(node: fx.Node) -> bool:
    return node.op.startswith("call") and _name_of(node) in _VIEWS_IN_PLACE


@dataclass(frozen=True)
class _Untraced:
    """In place of a DTensor, a mesh or a tensor inside `vmap`: the node that gives it."""

    node: fx.Node


class _AroundWrappedTensors(_ForInference):
    """Copies the calls on DTensors and those of `vmap` as they are. Traced, they would bake in fake tensors."""

    def run_node(self, node: fx.Node) -> Any:
        example = node.meta.get("example_value")
        wrapped = any(internals.is_distributed(v) or internals.is_batched(v) for v in internals.tree_leaves(example))
        takes_wrapped = any(type(self.env[n]) is _Untraced for n in node.all_input_nodes)
        if node.op == "placeholder" and not wrapped:
            return _with_inner_tensors(super().run_node(node))
        if node.op == "output" or not (wrapped or takes_wrapped or node.target in internals.VMAP_STATE):
            return super().run_node(node)
        graph = internals.active_tracer().graph
        if node.op == "placeholder":
            super().run_node(node)
            position = node.graph.find_nodes(op="placeholder").index(node)
            return _Untraced(graph.find_nodes(op="placeholder")[position])
        copy = graph.create_node(node.op, node.target, *fx.map_arg((node.args, node.kwargs), self._traced))
        copy.meta["stack_trace"] = node.meta.get("stack_trace")
        if wrapped or example is None:
            return _Untraced(copy)
        internals.trace_as(example, copy)
        return example

    def output(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer = internals.active_tracer()
        return fx.node.map_aggregate(args[0], lambda r: fx.Proxy(r.node, tracer) if type(r) is _Untraced else r)

    def _traced(self, node: fx.Node) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)):
                return internals.traced_node(value)
            return value.node if type(value) is _Untraced else value

        return fx.node.map_aggregate(self.env[node], convert)


def _with_inner_tensors(given: Any) -> Any:
    """A subclass, such as a weight of torchao's, computes with the tensors inside it. Those need an origin too."""
    for name, inner in internals.inner_tensors(given).items():
        node = internals.active_tracer().graph.call_function(getattr, (internals.traced_node(given), name))
        internals.trace_as(inner, node)
        _with_inner_tensors(inner)
    return given


def example_inputs(module: fx.GraphModule) -> list[Any]:
    return [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]


def needs_gradients(module: fx.GraphModule) -> bool:
    """Whether a gradient can flow back into the graph, from a result or from an input that it writes."""
    examples = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    results = (leaf for leaf in internals.tree_leaves(examples) if isinstance(leaf, torch.Tensor))
    inputs = (example for example in example_inputs(module) if isinstance(example, torch.Tensor))
    return any(result.grad_fn is not None for result in results) or any(map(internals.has_new_history, inputs))


def retrace(module: fx.GraphModule) -> fx.GraphModule:
    inputs = [None if internals.is_distributed(value) else value for value in example_inputs(module)]
    tensors: list[Any] = [value for value in inputs if isinstance(value, torch.Tensor)]
    fake_mode: Any = internals.maybe_get_fake_mode(tensors[0])
    with internals.outside_dynamo_tracing(), fake_mode, preserve_node_meta(), torch.no_grad():
        traced = make_fx(lambda *args: _AroundWrappedTensors(module).run(*args), pre_dispatch=True)(*inputs)
    _tidy(traced, module.graph.find_nodes(op="placeholder"))
    return traced


def _tidy(traced: fx.GraphModule, originals: Sequence[fx.Node]) -> None:
    graph = traced.graph
    for node, original in zip(graph.find_nodes(op="placeholder"), originals, strict=True):
        node.name = node.target = original.name
    for node in graph.find_nodes(op="call_function", target=aten.detach_.default):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    for node in graph.nodes:
        note_module(node)
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            _make_a_view(node)
    for node in graph.find_nodes(op="get_attr"):
        constant = getattr(traced, node.target)
        if internals.is_fake(constant):
            raise NotImplementedError("a transform such as torch.func.jvp hides some of its tensors from the trace")
        if type(constant) is torch.Tensor and constant.numel() == 1 and not constant.is_meta:
            node.meta["literal"] = constant.item()


def _make_a_view(node: fx.Node) -> None:
    """`t_` becomes `t`, and so on. That changes nothing, as the tracer hangs the tensor's later uses on this node."""
    name, _, overload = node.target.__name__.partition(".")  # type: ignore[union-attr]
    args, kwargs = node.args, node.kwargs
    if node.target is aten.set_.source_Tensor:
        target, args, kwargs = aten.alias.default, (node.all_input_nodes[-1],), {}
    elif name.startswith(("set_", "resize_")):
        raise NotImplementedError(f"{name} gives a tensor other memory")
    else:
        target = getattr(getattr(aten, name[:-1]), "int" if name == "transpose_" else overload)
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(node.graph.call_function(target, args, kwargs), propagate_meta=True)
    node.graph.erase_node(node)


def _spell_out(node: fx.Node, constant: torch.Tensor) -> None:
    """Back to the `torch.tensor` call that it came from, which puts its values into Inductor's cache key."""
    graph = node.graph
    with graph.inserting_before(node):
        kind: dict[str, Any] = {"dtype": constant.dtype, "device": constant.device}
        values = graph.call_function(torch.tensor, (constant.tolist(),), kind)
        shaped = graph.call_function(aten.reshape.default, (values, tuple(constant.shape)))
    values.meta["val"] = shaped.meta["val"] = node.meta.get("val")
    for user in node.replace_all_uses_with(shaped):
        if user.target is aten.lift_fresh_copy.default:
            user.replace_all_uses_with(shaped)
            graph.erase_node(user)
    graph.erase_node(node)


def put_back(traced: fx.GraphModule, module: fx.GraphModule) -> None:
    """Replaces the body of `module`. Its own placeholders stay: they mark the static inputs that CUDA graphs need."""
    graph = module.graph
    guard_shared_memory(traced.graph, graph)
    modes = [node.args for node in graph.find_nodes(op="call_function", target=internals.SET_GRAD_ENABLED)]
    inputs = dict(zip(traced.graph.find_nodes(op="placeholder"), graph.find_nodes(op="placeholder"), strict=True))
    for node in reversed(graph.nodes):
        if node.op != "placeholder":
            graph.erase_node(node)
    for node in traced.graph.find_nodes(op="get_attr"):
        constant = getattr(traced, node.target)
        if isinstance(constant, torch.Tensor):
            _spell_out(node, constant)
        else:
            node.target = f"latentc{node.target}"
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

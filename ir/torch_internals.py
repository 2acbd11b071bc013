"""Every use of torch's private API. It lives in the lowest layer so that all the others can import it."""

import contextlib
import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher as symbolic_kernels
from torch._functorch import predispatch
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._library.fake_class_registry import FakeScriptObject
from torch._subclasses.fake_tensor import FakeTensor, is_fake, maybe_get_fake_mode
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

__all__ = [
    "FloorDiv",
    "Max",
    "Min",
    "Mod",
    "PythonMod",
    "is_fake",
    "maybe_get_fake_mode",
    "symbolic_kernels",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

CHECKPOINT = tag_activation_checkpoint
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
# Dynamo's spelling of `.data`.
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
add_to_each, scaled_product = torch.ops.aten._foreach_add_.Scalar, torch._scaled_mm
SET_GRAD_ENABLED = torch._C._set_grad_enabled
# The calls with which Dynamo enters and leaves a `vmap`.
VMAP_STATE = (
    predispatch.lazy_load_decompositions,
    predispatch._vmap_increment_nesting,
    predispatch._vmap_decrement_nesting,
)
_UNREACHABLE_SOURCES = ("CONSTANT", "RANDOM_VALUE", "SYNTHETIC_LOCAL", "TEMP_LOCAL", "EPHEMERAL", "BACKWARD_STATE")


def schema(target: Any) -> Any:
    return getattr(target, "_schema", None)


def overload_for(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The overload that calling `target` picks."""
    if not isinstance(target, torch._ops.OpOverloadPacket):
        return target
    # Trying an overload that takes plain integers would fix a symbolic size at its present value.
    args, kwargs = tree_map_only(torch.SymInt, lambda size: 1, (args, kwargs))
    return getattr(target, torch._C._jit_resolve_packet(target._qualified_op_name, *args, **kwargs))


def evaluate_without_guards(shape_env: Any, claim: Any) -> Any:
    return shape_env._maybe_evaluate_static(shape_env.replace(claim))


def example_values(shape_env: Any) -> Any:
    return shape_env.backed_var_to_val


@contextlib.contextmanager
def outside_dynamo_tracing() -> Iterator[None]:
    """Within Dynamo's context, a trace would use the backend's fake mode rather than its inputs' own."""
    with torch._guards.tracing(None):
        yield


@contextlib.contextmanager
def sparing_other_threads() -> Iterator[None]:
    """On torch 2.11, a compiled function raises while any thread traces. With this it runs eagerly for that time."""
    with torch._dynamo.config.patch(error_on_nested_fx_trace=False):
        yield


@contextlib.contextmanager
def always_recompiling() -> Iterator[None]:
    """Dynamo would run a function eagerly once it has compiled it a few times."""
    with torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize):
        yield


def tracing_without_cache() -> contextlib.AbstractContextManager[None]:
    """For a graph whose ops seldom repeat. Noting a result with symbolic sizes takes longer than deriving it."""
    return torch._dynamo.config.patch(fake_tensor_cache_enabled=False)


def has_global_forward_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def process_group_named(name: Any) -> Any:
    """The lookup that torch's functional collectives use."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def mark_static_address(tensor: torch.Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)


def mark_varying(tensor: torch.Tensor, *dims: int) -> None:
    """Has Dynamo make these sizes symbolic from the first call, each apart from any that it happens to equal."""
    for dim in dims:
        if tensor.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


def example_of(node: fx.Node) -> Any:
    """In a rewritten graph, whose placeholders are still Dynamo's."""
    return node.meta.get("val", node.meta.get("example_value"))


def as_input(example: Any) -> Any:
    """An example of Dynamo's own trace, as one for the compiler after it, which has another fake mode."""
    if not isinstance(example, torch.Tensor):
        return example
    with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
        return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)


def has_static_address(placeholder: fx.Node) -> bool:
    """Whether Dynamo knows this input as a parameter, a buffer or a tensor that was marked."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_plain_input(placeholder: fx.Node) -> bool:
    """Whether this is a dense tensor of the caller's, which a guard can find again. Dynamo also wraps numbers."""
    from torch._dynamo.source import is_from_skip_guard_source

    given, example = placeholder.meta.get("grapharg"), placeholder.meta.get("example_value")
    if given is None or given.pass_arg_as_tensor or type(example) is not FakeTensor or example.layout != torch.strided:
        return False
    source = given.source
    return not is_from_skip_guard_source(source) and source.guard_source.name not in _UNREACHABLE_SOURCES


def real_input(placeholder: fx.Node) -> Any:
    """In the call that is being compiled."""
    return placeholder.meta["grapharg"].example


def guard_inputs(placeholders: list[fx.Node], holds: Callable[..., bool], description: str) -> None:
    """Has Dynamo compile the frame again unless `holds` accepts these inputs."""
    from torch._dynamo.guards import install_guard

    sources = [node.meta["grapharg"].source for node in placeholders]
    code = f"___holds({', '.join(source.name for source in sources)})"
    if torch._guards.TracingContext.try_get() is not None:
        install_guard(sources[0].make_guard(functools.partial(_build_guard, code=code, holds=holds, text=description)))


def _build_guard(builder: Any, guard: Any, code: str, holds: Callable[..., bool], text: str) -> None:
    from torch._dynamo.guards import _get_closure_vars

    builder.add_python_lambda_leaf_guard_to_root([code], [text], {**_get_closure_vars(), "___holds": holds})


def lie_at(tensors: list[Any], addresses: list[int | None], places: list[int]) -> bool:
    """Whether the tensors at `places` have those addresses."""
    return torch._C._tensors_data_ptrs_at_indices_equal(tensors, addresses, places)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch, where they are of one type and layout."""
    torch._foreach_copy_(targets, sources)


def current_stream(device: torch.device) -> int:
    """Its handle, in a tenth of the time that the public call takes."""
    return torch._C._cuda_getCurrentRawStream(device.index)


@contextlib.contextmanager
def own_blas_workspace() -> Iterator[None]:
    """Around a capture: cuBLAS takes its workspace from the graph's pool, and does not keep it for other work."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Computes for real, whatever fake or tracing modes are active."""
    with torch.utils._python_dispatch._disable_current_modes():
        yield


def observing_ops(observe: Callable[..., None]) -> Any:
    """In this block, `observe` gets each ATen op, its arguments and keywords, its result, and whether it writes."""

    class Observer(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = op(*args, **(kwargs or {}))
            observe(op, args, kwargs or {}, result, op._schema.is_mutable)
            return result

    return Observer()


def is_distributed(value: Any) -> bool:
    """Whether this is a DTensor, or the stand-in that Dynamo traces for an object such as a mesh."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return isinstance(value, (dtensor, FakeScriptObject))


def inner_tensors(value: Any) -> dict[str, Any]:
    """Those that a tensor subclass wraps, by attribute."""
    names = value.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(value) else ()
    return {name: getattr(value, name) for name in names}


def has_new_history(example: torch.Tensor) -> bool:
    """Whether autograd recorded a write to this input of Dynamo's. The history that it came with is an `Error` node."""
    return example.grad_fn is not None and example._version > 0 and type(example.grad_fn).__name__ != "Error"


def is_batched(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and torch._C._functorch.is_batchedtensor(value)


def traced_node(value: Any) -> fx.Node:
    """During `make_fx`: the node that gave a tensor or a symbolic size."""
    slot = proxy_tensor.get_proxy_slot(value, active_tracer())
    return (slot.proxy if isinstance(value, torch.Tensor) else slot.force()).node


def trace_as(value: Any, node: fx.Node) -> None:
    """During `make_fx`: makes `node` the origin of `value`."""
    tracer = active_tracer()
    with proxy_tensor.disable_proxy_modes_tracing():
        proxy_tensor.track_tensor_tree(value, fx.Proxy(node, tracer), constant=None, tracer=tracer)


def active_tracer() -> Any:
    mode: Any = proxy_tensor.get_proxy_mode()
    return mode.tracer


def inductor_mode(mode: str | None) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode)) if mode else {}


def inductor_modes() -> list[str]:
    from torch._inductor import list_mode_options

    return list(list_mode_options())


def inductor_option_exists(name: str) -> bool:
    from torch._inductor import config

    return name in config.get_config_copy()


def compile_with_inductor(module: fx.GraphModule, inputs: list[Any], settings: dict[str, Any]) -> Callable[..., Any]:
    return torch._TorchCompileInductorWrapper(None, settings, None)(module, inputs)


@contextlib.contextmanager
def editing_inductor_kernels(edit: Callable[[str], str]) -> Iterator[None]:
    """Passes the source of each Triton kernel that Inductor generates through `edit`. Dynamo's lock must be held."""
    from torch._inductor.codegen.triton import TritonKernel

    generate = TritonKernel.codegen_kernel
    with mock.patch.object(TritonKernel, "codegen_kernel", lambda *args, **named: edit(generate(*args, **named))):
        yield


def keep_in_memory() -> Any:
    """An op of a tensor and its strides. Inductor stores its result, rather than inline it into each reader."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order


def triton_folder(card: int) -> str:
    """Where Inductor has Triton keep its binaries. It tells Triton only once it builds a kernel itself."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    return triton_cache_dir(card)


def settle_assembler() -> None:
    """Points Triton at torch's own ptxas, if torch has one and the user has named none.

    Inductor does so if and when it builds a kernel, so a process that hits Inductor's caches would miss Triton's.
    """
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    _set_triton_ptxas_path()


def reset_inductor() -> None:
    """Drop recorded CUDA graphs, as `torch.compiler.reset()` has Inductor's own backend do."""
    if torch.cuda.is_initialized():
        torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def register_backend(backend: Any, name: str) -> None:
    torch._dynamo.register_backend(backend, name)


def graph_breaks() -> list[Any]:
    """Those that Dynamo has met since it was reset, oldest first. Each has a `reason` and a `user_stack`."""
    return torch._dynamo.utils.graph_break_reasons


def final_graph_break(module: fx.GraphModule) -> Any:
    """The break at which one of Dynamo's graphs ends, or None if its function returns."""
    ending = getattr(module, "compile_subgraph_reason", None)
    return ending if ending is not None and ending.graph_break else None


def running_frames() -> list[tuple[Any, dict[str, Any]]]:
    """In a backend: the code and locals of the function being compiled, then of its callers in the compiled call."""
    translator = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if translator is None:
        return []
    callers: list[Any] = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename == torch._dynamo.convert_frame.__file__:
            callers = []
        else:
            callers.append(frame)
    inside = itertools.takewhile(lambda frame: frame.f_code.co_filename != torch._dynamo.eval_frame.__file__, callers)
    return [(translator.f_code, translator.f_locals), *((frame.f_code, frame.f_locals) for frame in inside)]


def is_resumed(code: Any) -> bool:
    """Whether this is the rest of a function after a graph break."""
    return code.co_name.startswith(torch._dynamo.resume_execution.TORCH_DYNAMO_RESUME_IN_PREFIX)


def is_hidden_from_dynamo(function: Any) -> bool:
    """Whether `torch.compiler.disable` was applied to it."""
    return getattr(function, "_torchdynamo_disable", False) is True


def original_module(module: Any) -> Any:
    """The one that `torch.compile` was given, if this is what it returned."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def uncompiled_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Those that `torch.compile` has given this module, each with what was there before."""
    own = {name: each for name in ("forward", "_compiled_call_impl") if (each := vars(module).get(name))}
    return {
        name: plain
        for name, each in own.items()
        if not is_hidden_from_dynamo(each) and (plain := torch._dynamo.eval_frame.innermost_fn(each)) is not each
    }


def trace_again(code: Any) -> None:
    """Dynamo gives up for good on a function whose trace has failed, if only for a bad argument. Its graphs stay."""
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    torch._dynamo.eval_frame.set_code_exec_strategy(code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))


def graphs_left_for(code: Any) -> int:
    """How often Dynamo will compile `code` anew. A compilation in hand counts among these."""
    frames = torch._dynamo.eval_frame
    if hasattr(frames, "_get_cache_entries_for_region"):
        compiled = frames._get_cache_entries_for_region(code, frames.get_eval_frame_isolate_recompiles_id())
    else:
        compiled = frames._debug_get_cache_entry_list(code)
    return torch._dynamo.config.recompile_limit - len(compiled)


def failed_guards(code: Any) -> list[str]:
    """While `code` is compiled again: for each of its earlier graphs, why that does not fit this call."""
    earlier = torch._dynamo.config.recompile_limit - graphs_left_for(code)
    reasons = torch._dynamo.utils.guard_failures.get(code, [])
    return [str(reason) for reason in reasons[-earlier:]] if earlier > 0 else []


def _refusals_to_recompile() -> int:
    refusals = torch._dynamo.utils.counters["unimplemented"]
    return sum(count for refusal, count in refusals.items() if "recompile limit exceeded" in refusal)


_refusals_at_reset = 0


def forget_exceeded_limits() -> None:
    """Dynamo's own reset keeps its counts."""
    global _refusals_at_reset
    _refusals_at_reset = _refusals_to_recompile()


def has_exceeded_a_limit() -> bool:
    """Whether Dynamo has refused, since the last reset, to compile some function once more."""
    return _refusals_to_recompile() not in (0, _refusals_at_reset)

"""Hands a graph to Inductor."""

import contextlib
import hashlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from ..ir import torch_internals as internals
from ..kernels.targets import target_of
from .overlap import overlapped


def compile_graph(
    module: fx.GraphModule, inputs: list[Any], settings: dict[str, Any], captured_on: torch.device | None = None
) -> Callable[..., Any]:
    """Only a graph that will be captured overlaps its launches, since such a launch costs the host more."""
    overlaps = captured_on is not None and target_of(captured_on).overlaps_launches
    config: Any = torch.compiler.config
    with (
        config.patch(cache_key_tag=config.cache_key_tag + _contracts(module.graph) + "overlapped" * overlaps),
        internals.editing_inductor_kernels(overlapped) if overlaps else contextlib.nullcontext(),
        _silent_about_complex() if _only_views_complex(module.graph) else contextlib.nullcontext(),
    ):
        return internals.compile_with_inductor(module, inputs, settings)


def _only_views_complex(graph: fx.Graph) -> bool:
    """As in a layer whose RoPE has become real, but whose angles still come as a complex input."""
    examples = {node: internals.example_of(node) for node in graph.nodes}
    found = [node for node, each in examples.items() if isinstance(each, torch.Tensor) and each.is_complex()]
    users = {user.target for node in found for user in node.users}
    return users == {torch.ops.aten.view_as_real.default} and all(node.op == "placeholder" for node in found)


@contextlib.contextmanager
def _silent_about_complex() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Torchinductor does not support code generation for complex")
        yield


def _contracts(graph: fx.Graph) -> str:
    """A digest of what Inductor's code assumes of our ops. Its caches know only their names, so outlive an upgrade."""
    contracts = set()
    for node in graph.nodes:
        if node.op == "call_function" and str(node.target).startswith("latentc."):
            overload: Any = getattr(node.target, "default", node.target)
            results = internals.tree_leaves(internals.example_of(node))
            layouts = [(r.dtype, r.shape, r.stride()) for r in results if isinstance(r, torch.Tensor)]
            contracts.add(f"{internals.schema(overload)} {overload.tags} {layouts}")
    return hashlib.sha256("\n".join(sorted(contracts)).encode()).hexdigest() if contracts else ""

"""Handles a graph that allocates a static cache, as the first chunk of a compiled prefill does."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from ..ir import Op
from ..ir.checks import INTEGERS
from ..ir.torch_internals import mark_static_address
from ..ir.verifier import nodes_of
from ..passes.analysis.lineage import origin
from ..passes.graph import is_tensor, op_name, value, written_by


def new_cache_results(graph: fx.Graph) -> list[int]:
    """The places, among the results, of caches that a rewritten graph makes and of their counters."""
    written = {origin(target) for node in nodes_of(graph, Op) for target in written_by(node)}
    made = {node for node in written if op_name(node) in ("zeros", "new_zeros", "zeros_like")}
    results: Any = graph.output_node().args[0]
    tensors = {place: node for place, node in enumerate(results) if made and is_tensor(node)}
    caches = [place for place, node in tensors.items() if origin(node) in made]
    counters = [place for place, node in tensors.items() if value(node).ndim < 2 and value(node).dtype in INTEGERS]
    return caches + counters if caches else []


def marking_static(compiled: Callable[..., Sequence[Tensor]], places: list[int]) -> Callable[..., Sequence[Tensor]]:
    """transformers marks a cache's tensors only outside a graph. Unmarked, no later step could be a CUDA graph."""

    def call(*inputs: Any) -> Sequence[Tensor]:
        results = compiled(*inputs)
        for place in places:
            mark_static_address(results[place])
        return results

    return call

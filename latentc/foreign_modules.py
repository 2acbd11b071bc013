"""Recognises the quantised modules of other libraries, which hide a model from the passes."""

from collections.abc import Iterator

from torch import fx

from .passes import Declined

# By a part of their source's path. This decides only what a warning says.
_LIBRARIES = {
    "compressed_tensors": "compressed-tensors' modules",
    "finegrained_fp8.py": "transformers' FP8 modules",
}
_REMEDY = "load the checkpoint with latentc.from_pretrained"


def breaks_in_foreign_modules(module: fx.GraphModule) -> Iterator[Declined]:
    """Whether one of them ended this graph of Dynamo's."""
    stack = getattr(getattr(module, "compile_subgraph_reason", None), "user_stack", ())
    for part, name in _LIBRARIES.items():
        if any(part in frame.filename for frame in stack):
            yield Declined("graph", f"they break the graph in every layer; {_REMEDY}", name)


def foreign_products(graph: fx.Graph) -> Iterator[Declined]:
    for part, name in _LIBRARIES.items():
        if any(part in (node.meta.get("stack_trace") or "") for node in graph.nodes):
            yield Declined("weight", f"their kernels are opaque; {_REMEDY}", name)

"""Recognises the quantised modules of other libraries, which hide a model from the passes."""

from collections.abc import Iterator, Sequence

from torch import fx

from ..passes import Declined

# By a part of their source's path. This decides only what a warning says.
_LIBRARIES = {
    "compressed_tensors": "compressed-tensors' modules",
    "finegrained_fp8.py": "transformers' FP8 modules",
}
_REMEDY = "load the checkpoint with latentc.from_pretrained"


def remedy_for(files: Sequence[str]) -> str:
    """What to add to a reason whose cause lies in these files."""
    names = [name for part, name in _LIBRARIES.items() if any(part in file for file in files)]
    return f"; to do without {names[0]}, {_REMEDY}" if names else ""


def foreign_products(graph: fx.Graph) -> Iterator[Declined]:
    for part, name in _LIBRARIES.items():
        if any(part in (node.meta.get("stack_trace") or "") for node in graph.nodes):
            yield Declined("weight", f"their kernels are opaque; {_REMEDY}", name)

"""Has Dynamo compile again when an input that a graph writes comes to share memory with other inputs.

The passes rely on which inputs share memory, and Dynamo itself guards only against one tensor being given twice.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import fx

from ..ir import torch_internals as internals
from ..passes.graph import Writes, value


def guard_shared_memory(traced: fx.Graph, original: fx.Graph) -> None:
    writes = Writes(traced)
    by_device: dict[torch.device, dict[fx.Node, bool]] = defaultdict(dict)
    for node, given in zip(traced.find_nodes(op="placeholder"), original.find_nodes(op="placeholder"), strict=True):
        if internals.is_plain_input(given):
            by_device[value(node).device][given] = bool(writes.declared_to(node))
    for device, inputs in by_device.items():
        written = [node for node, is_written in inputs.items() if is_written]
        # A step that writes only at fixed addresses may be a CUDA graph, whose time is then the host's.
        is_replayed = device.type != "cpu" and all(map(internals.has_static_address, written))
        if written and len(inputs) > 1 and not is_replayed:
            order = [*written, *(node for node in inputs if not inputs[node])]
            sharing = _sharing([internals.real_input(node) for node in order], len(written))
            holds = functools.partial(_is_shared_as, sharing, len(written))
            internals.guard_inputs(order, holds, "latentc: the written inputs share memory as before")


def _sharing(tensors: Sequence[torch.Tensor], written: int) -> list[int | None]:
    """For each tensor, which of the first `written` has its storage."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    places = {storage: place for place, storage in enumerate(storages[:written])}
    return [places.get(storage) for storage in storages]


def _is_shared_as(sharing: list[int | None], written: int, *tensors: torch.Tensor) -> bool:
    return _sharing(tensors, written) == sharing

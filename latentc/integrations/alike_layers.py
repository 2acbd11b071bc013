"""Finds the layers of a model that do the same as an earlier one, so that only one of each kind need be traced."""

import contextlib
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from torch import nn

from .generation.layers import layers_of
from .generation.patches import replaced


def repeats_in(decoder: Any) -> dict[nn.Module, nn.Module]:
    """Each repeated layer, and the first like it. A layer may feed the next, so their neighbours are alike too."""
    layers = list(layers_of(decoder))
    lists = [each for each in vars(decoder.config).values() if isinstance(each, (list, tuple))]
    kinds = [
        (_build_of(layer), repr([each[place] for each in lists if len(each) == len(layers)]))
        for place, layer in enumerate(layers)
    ]
    first: dict[Hashable, nn.Module] = {}
    padded = [None, *kinds, None]
    firsts = [first.setdefault(tuple(padded[place : place + 3]), layer) for place, layer in enumerate(layers)]
    return {layer: model for layer, model in zip(layers, firsts, strict=True) if layer is not model}


def _build_of(layer: nn.Module) -> Hashable:
    settings = [
        (type(module), name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, (type(None), int, float, str)) and name != "layer_idx"
    ]
    return (*settings, *((name, each.shape, each.dtype) for name, each in layer.state_dict().items()))


@contextlib.contextmanager
def skipping(decoder: Any, repeats: Collection[nn.Module]) -> Iterator[None]:
    """A repeated layer computes nothing, and returns what the last layer that ran did."""
    last: list[Any] = [None]

    def note(module: nn.Module, inputs: Any, outputs: Any) -> None:
        last[0] = outputs

    with contextlib.ExitStack() as stack:
        for layer in layers_of(decoder) if repeats else ():
            if layer in repeats:
                stack.enter_context(replaced(layer, "forward", lambda *args, **kwargs: last[0]))
            else:
                stack.enter_context(layer.register_forward_hook(note))
        yield

"""Replaces attributes of single objects for a while, leaving their classes alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...ir.torch_internals import uncompiled_attributes


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.update(earlier) if earlier else own.pop(name)


@contextlib.contextmanager
def without_users_compile(model: nn.Module) -> Iterator[None]:
    """Sets aside a `torch.compile` of a layer, or of a module around the layers. It would trace their stand-ins."""
    with contextlib.ExitStack() as stack:
        for module in _down_to_the_layers(model):
            for name, plain in uncompiled_attributes(module).items():
                stack.enter_context(replaced(module, name, plain))
        yield


def _down_to_the_layers(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        yield from [child] if isinstance(module, nn.ModuleList) else _down_to_the_layers(child)

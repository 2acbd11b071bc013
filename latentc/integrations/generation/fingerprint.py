"""What a captured graph assumes of a model. A replay runs no Python, so no guard of Dynamo's looks at any of it."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

_PLAIN = frozenset({type(None), bool, int, float, str})


def fingerprint(module: nn.Module) -> list[Any]:
    """Where its tensors lie, and every setting of its modules, such as which adapter is on or a patched `forward`."""
    found: list[Any] = []
    values: list[Any] = [module]
    seen: set[int] = set()
    # Every call of `generate` waits for this, so it is one flat loop over a list that grows.
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            found.append(value)
        elif kind is OrderedDict and not value:
            found.append(0)  # half of all values are empty tables of hooks
        elif issubclass(kind, (dict, list, tuple, set)):
            found.append(len(value))
            if value and id(value) not in seen:
                seen.add(id(value))
                values += value.values() if issubclass(kind, dict) else value
        elif kind is nn.Parameter or kind is Tensor:
            found.append((value.data_ptr(), value.shape, value.stride(), value.dtype))
        elif issubclass(kind, (nn.Module, PreTrainedConfig, Tensor)):
            # These are not held, so that a weight that was replaced can be freed.
            found.append((id(value), kind, getattr(kind, "forward", None)))
            values.append(vars(value))
        else:
            # Held, or its successor could get the same address.
            found.append((id(value), value))
    return found

"""What a captured graph assumes of a model. A replay runs no Python, so no guard of Dynamo's looks at any of it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

_PLAIN = frozenset({type(None), bool, int, float, str})


def fingerprint(module: nn.Module) -> list[Any]:
    """Where its tensors lie, and every setting of its modules, such as which adapter is on."""
    found: list[Any] = []
    seen: set[int] = set()

    def note(values: Iterable[Any]) -> None:
        for value in values:
            if type(value) in _PLAIN:
                found.append(value)
            elif isinstance(value, (dict, list, tuple, set)):
                if value:
                    note(value.values() if isinstance(value, dict) else value)
            elif type(value) in (Tensor, nn.Parameter):
                found.append((value.data_ptr(), value.shape, value.stride(), value.dtype))
            else:
                found.append(id(value))
                if isinstance(value, (nn.Module, PreTrainedConfig, Tensor)) and id(value) not in seen:
                    seen.add(id(value))
                    note([each for name, each in vars(value).items() if name != "forward"])

    note([module])
    return found

"""The fast path of a model that the pages cannot serve alone: transformers' static cache, and its compiled steps."""

import contextlib
from typing import Any

import torch
import transformers
from transformers.generation import GenerationMode

from .patches import replaced

_LEAST_CAPACITY = 256
_COMPILED_MODES = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE


def _compile_config(options: dict[str, Any] | None) -> Any:
    if options is None:
        return transformers.CompileConfig(backend="latentc")
    return transformers.CompileConfig(backend="latentc", mode=None, options=options | {"triton.cudagraphs": True})


def ask_for_cache(config: Any, mode: Any, length: int, options: dict[str, Any] | None) -> int:
    """Has `generate` make a static cache, if it would compile that one's steps. Returns the length to make."""
    if mode not in _COMPILED_MODES or config.is_assistant or not config.use_cache or config.cache_implementation:
        return length
    config.cache_implementation = "static"
    config.compile_config = config.compile_config or _compile_config(options)
    config.compile_config._compile_all_devices = True
    return max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())


def are_compiled(model: Any, config: Any, model_kwargs: dict[str, Any], mode: Any) -> bool:
    """Whether transformers will compile this call's steps."""
    return mode in _COMPILED_MODES and model._valid_auto_compile_criteria(model_kwargs, config)


def compiling(model: Any, options: dict[str, Any] | None) -> contextlib.AbstractContextManager[None]:
    """transformers would keep the compiled call on the model, and a copy of the model would then run the original."""

    def get_compiled_call(config: Any) -> Any:
        return torch.compile(model.__call__, **(config or _compile_config(options)).to_dict())

    return replaced(model, "get_compiled_call", get_compiled_call)

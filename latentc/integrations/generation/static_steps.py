"""The fast path of a model that the pages cannot serve alone: transformers' static cache, and its compiled steps."""

from typing import Any

import transformers
from transformers.generation import GenerationMode

_LEAST_CAPACITY = 256
_COMPILED_MODES = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE


def compile_config(options: dict[str, Any] | None) -> Any:
    if options is None:
        return transformers.CompileConfig(backend="latentc")
    return transformers.CompileConfig(backend="latentc", mode=None, options=options | {"triton.cudagraphs": True})


def ask_for_cache(config: Any, mode: Any, length: int, options: dict[str, Any] | None) -> int:
    """Has `generate` make a static cache, if it would compile that one's steps. Returns the length to make."""
    if mode not in _COMPILED_MODES or config.is_assistant or not config.use_cache or config.cache_implementation:
        return length
    config.cache_implementation = "static"
    config.compile_config = config.compile_config or compile_config(options)
    config.compile_config._compile_all_devices = True
    return max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())


def are_compiled(model: Any, config: Any, model_kwargs: dict[str, Any], mode: Any) -> bool:
    """Whether transformers will compile this call's steps."""
    return mode in _COMPILED_MODES and model._valid_auto_compile_criteria(model_kwargs, config)

"""The fast path of a model that the pages cannot serve alone: transformers' static cache, and its compiled steps."""

import contextlib
from typing import Any

import transformers
from transformers.generation import GenerationMode

from ..hf import CACHE_KEYWORD
from .patches import replaced

_LEAST_CAPACITY = 256


def compile_config(options: dict[str, Any] | None) -> Any:
    if options is None:
        return transformers.CompileConfig(backend="latentc")
    return transformers.CompileConfig(backend="latentc", mode=None, options=options | {"triton.cudagraphs": True})


def chosen(model: Any, options: dict[str, Any] | None) -> contextlib.AbstractContextManager[None]:
    """Has `generate` make a static cache, in a call whose cache nobody sees. It compiles no other loop's steps."""
    prepare = model._prepare_cache_for_generation

    def prepare_static(config: Any, model_kwargs: dict[str, Any], mode: Any, batch_size: int, length: int) -> Any:
        is_seen = model_kwargs.get(CACHE_KEYWORD) is not None or config.return_dict_in_generate
        is_plain = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) and not config.is_assistant
        if is_plain and config.use_cache and config.cache_implementation is None and not is_seen:
            config.cache_implementation = "static"
            config.compile_config = config.compile_config or compile_config(options)
            config.compile_config._compile_all_devices = True
            length = max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())
        return prepare(config, model_kwargs, mode, batch_size, length)

    return replaced(model, "_prepare_cache_for_generation", prepare_static)

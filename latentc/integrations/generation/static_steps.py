"""The fast path of a model that the pages cannot serve alone: transformers' static cache, and its compiled steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.generation import GenerationMode

from .patches import replaced

_LEAST_CAPACITY = 256
# Rows, capacity and a sliding window's phase each give graphs, and together they pass Dynamo's limit of 8.
_MOST_GRAPHS = 64
_PLAIN_MODES = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE


def _compile_config(options: dict[str, Any] | None) -> Any:
    if options is None:
        return transformers.CompileConfig(backend="latentc")
    return transformers.CompileConfig(backend="latentc", mode=None, options=options | {"triton.cudagraphs": True})


def ask_for_cache(config: Any, mode: Any, length: int, options: dict[str, Any] | None) -> int:
    """Has `generate` make a static cache, for a greedy or sampled call. Returns the length to make."""
    if mode not in _PLAIN_MODES or config.is_assistant or not config.use_cache or config.cache_implementation:
        return length
    config.cache_implementation = "static"
    config.compile_config = config.compile_config or _compile_config(options)
    config.compile_config._compile_all_devices = True
    return max(_LEAST_CAPACITY, 1 << (length - 1).bit_length())


def are_compiled(model: Any, config: Any, model_kwargs: dict[str, Any], mode: Any) -> bool:
    """Whether transformers will compile this call's steps."""
    may_compile = mode in (*_PLAIN_MODES, GenerationMode.ASSISTED_GENERATION)
    return may_compile and model._valid_auto_compile_criteria(model_kwargs, config)


@contextlib.contextmanager
def compiling(model: Any, options: dict[str, Any] | None) -> Iterator[None]:
    """transformers would keep the compiled call on the model, and a copy of the model would then run the original."""

    def get_compiled_call(config: Any) -> Any:
        return torch.compile(model.__call__, **(config or _compile_config(options)).to_dict())

    limit = torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS)  # type: ignore[attr-defined]
    with replaced(model, "get_compiled_call", get_compiled_call), limit:
        yield

"""What transformers spells differently from one release to the next."""

import inspect
from collections.abc import Callable
from typing import Any

from transformers.masking_utils import create_causal_mask
from transformers.utils import output_capturing


def _cache_keyword(function: Callable[..., Any]) -> str:
    """It is `past_key_values` up to 5.17, and `cache` by 5.27."""
    return "cache" if "cache" in inspect.signature(function).parameters else "past_key_values"


CACHE_KEYWORD = _cache_keyword(create_causal_mask)


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """The keyword argument that hands `cache` to `model`."""
    return {_cache_keyword(type(model).forward): cache}


def without_recording(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """transformers' hooks for optional outputs break a graph, unless that graph itself says what to record."""
    token = output_capturing._active_collector.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        output_capturing._active_collector.reset(token)

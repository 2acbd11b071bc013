"""What transformers spells differently from one release to the next."""

import inspect
from collections.abc import Callable
from typing import Any

from transformers.masking_utils import create_causal_mask


def _cache_keyword(function: Callable[..., Any]) -> str:
    """It is `past_key_values` up to 5.17, and `cache` by 5.27."""
    return "cache" if "cache" in inspect.signature(function).parameters else "past_key_values"


CACHE_KEYWORD = _cache_keyword(create_causal_mask)


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """The keyword argument that hands `cache` to `model`."""
    return {_cache_keyword(type(model).forward): cache}

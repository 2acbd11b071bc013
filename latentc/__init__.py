"""A `torch.compile` backend for Multi-head Latent Attention and sparse indexers."""

from typing import TYPE_CHECKING, Any

import torch

from . import backend, compat, runtime
from .backend import DeclinedError, DeclinedWarning
from .explain import Explanation, explain
from .passes import Declined
from .report import Report, record

if TYPE_CHECKING:
    from .runtime.paged_cache import PagedCache as PagedCache

ops = torch.ops.latentc

# `PagedCache` is left out, so that `import *` works without transformers.
__all__ = [
    "Declined",
    "DeclinedError",
    "DeclinedWarning",
    "Explanation",
    "Report",
    "compat",
    "explain",
    "ops",
    "record",
    "runtime",
]

backend.register()


def __getattr__(name: str) -> Any:
    if name != "PagedCache":
        raise AttributeError(f"module 'latentc' has no attribute {name!r}")
    try:
        from .runtime.paged_cache import PagedCache
    except ModuleNotFoundError as error:
        raise ImportError('latentc.PagedCache needs transformers: pip install "latentc[transformers]"') from error
    return PagedCache

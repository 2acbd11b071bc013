"""A `torch.compile` backend for Multi-head Latent Attention and sparse indexers."""

import importlib
from typing import TYPE_CHECKING, Any

import torch

from . import backend, compat, runtime
from .backend import DeclinedError, DeclinedWarning
from .checkpoints.errors import ModelError
from .explain import Explanation, explain
from .lowering import MismatchError
from .options import with_pass
from .passes import Declined
from .report import Report, record

if TYPE_CHECKING:
    from .checkpoints.loading import from_pretrained as from_pretrained
    from .runtime.paged_cache import PagedCache as PagedCache
    from .runtime.parallel.sharded_cache import ShardedCache as ShardedCache

ops = torch.ops.latentc

# These are imported on first use and left out of `__all__`, so that the rest works without transformers.
_NEED_TRANSFORMERS = {
    "PagedCache": ".runtime.paged_cache",
    "ShardedCache": ".runtime.parallel.sharded_cache",
    "from_pretrained": ".checkpoints.loading",
}
__all__ = [
    "Declined",
    "DeclinedError",
    "DeclinedWarning",
    "Explanation",
    "MismatchError",
    "ModelError",
    "Report",
    "compat",
    "explain",
    "ops",
    "record",
    "runtime",
    "with_pass",
]

backend.register()


def __getattr__(name: str) -> Any:
    if name not in _NEED_TRANSFORMERS:
        raise AttributeError(f"module 'latentc' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_NEED_TRANSFORMERS[name], __name__), name)
    except ModuleNotFoundError as error:
        raise ImportError(f'latentc.{name} needs transformers: pip install "transformers>=5.17"') from error

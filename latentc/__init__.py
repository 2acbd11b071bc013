"""A `torch.compile` backend for Multi-head Latent Attention and sparse indexers."""

import importlib
from typing import TYPE_CHECKING, Any

import torch

from . import compat, moved, runtime
from .driver import backend
from .driver.backend import DeclinedError, DeclinedWarning
from .driver.options import with_pass
from .inspection.explain import Explanation, explain
from .inspection.report import Report, record
from .integrations.checkpoints.errors import ModelError
from .lowering import MismatchError
from .passes import Declined

if TYPE_CHECKING:
    from .integrations.checkpoints.loading import from_pretrained as from_pretrained
    from .integrations.generation.optimize import optimize as optimize
    from .runtime.paged_cache import PagedCache as PagedCache
    from .runtime.parallel.sharded_cache import ShardedCache as ShardedCache

ops = torch.ops.latentc

# These are imported on first use and left out of `__all__`, so that the rest works without transformers.
_NEED_TRANSFORMERS = {
    "PagedCache": ".runtime.paged_cache",
    "ShardedCache": ".runtime.parallel.sharded_cache",
    "from_pretrained": ".integrations.checkpoints.loading",
    "optimize": ".integrations.generation.optimize",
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
moved.redirect_imports()


def __getattr__(name: str) -> Any:
    if f"{__name__}.{name}" in moved.MOVED:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _NEED_TRANSFORMERS:
        raise AttributeError(f"module 'latentc' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_NEED_TRANSFORMERS[name], __name__), name)
    except ModuleNotFoundError as error:
        raise ImportError(f'latentc.{name} needs transformers: pip install "transformers>=5.17"') from error

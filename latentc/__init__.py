"""A `torch.compile` backend for Multi-head Latent Attention and sparse indexers."""

import torch

from . import backend
from .backend import DeclinedError, DeclinedWarning
from .explain import Explanation, explain
from .passes import Declined
from .report import Report, record

ops = torch.ops.latentc

__all__ = ["Declined", "DeclinedError", "DeclinedWarning", "Explanation", "Report", "explain", "ops", "record"]

backend.register()

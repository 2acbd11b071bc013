"""Rewrites for paged caches."""

from ..manager import Pass
from .fold_gathers import fold_gathers
from .separate_addresses import separate_addresses
from .split_pool_writes import split_pool_writes

PASSES: tuple[Pass, ...] = (fold_gathers, split_pool_writes, separate_addresses)

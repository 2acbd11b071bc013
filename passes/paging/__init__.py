"""Rewrites for paged caches."""

from .fold_gathers import fold_gathers as fold_gathers
from .separate_addresses import separate_addresses as separate_addresses
from .split_pool_writes import split_pool_writes as split_pool_writes

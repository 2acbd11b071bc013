"""Rewrites for paged caches."""

from ..manager import Pass

PASSES: tuple[Pass, ...] = ()

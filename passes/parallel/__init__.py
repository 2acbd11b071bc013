"""Rewrites for routed experts and for attention that spans ranks."""

from ..manager import Pass

# Before attention is matched, and after its masks have become bounds.
EARLY_PASSES: tuple[Pass, ...] = ()
LATE_PASSES: tuple[Pass, ...] = ()

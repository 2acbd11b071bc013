"""Rewrites for routed experts and for attention that spans ranks."""

from ..manager import Pass
from .functionalise_reductions import functionalise_reductions
from .localise_attention import localise_attention
from .match_moe import match_moe

# Before attention is matched, and after its masks have become bounds.
EARLY_PASSES: tuple[Pass, ...] = (functionalise_reductions, match_moe)
LATE_PASSES: tuple[Pass, ...] = (localise_attention,)

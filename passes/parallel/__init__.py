"""Rewrites for what spans ranks."""

from .functionalise_reductions import functionalise_reductions as functionalise_reductions
from .localise_attention import localise_attention as localise_attention

"""Finds routed experts."""

from .match_moe import match_moe as match_moe

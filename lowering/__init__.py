"""From an IR op to kernel specs, schedules and launches. Importing this package makes the ops use it."""

from .dispatch import kernels_for, run_with
from .graph import LoweredOp, lower_graph, schedule_notes

__all__ = ["LoweredOp", "kernels_for", "lower_graph", "run_with", "schedule_notes"]

"""From an IR op to kernel specs, schedules and launches. Importing this package makes the ops use it."""

from .comparison import MismatchError
from .dispatch import kernels_for, run_with
from .graph import lower_graph
from .preview import Preview

__all__ = ["MismatchError", "Preview", "kernels_for", "lower_graph", "run_with"]

"""From an IR op to kernel specs, schedules and launches. Each module here registers its lowerings."""

from . import dense, heads, indexer, moe, project, sparse, writes  # noqa: F401
from .comparison import MismatchError
from .dispatch import kernels_for, run_with
from .distributed import shards  # noqa: F401
from .graph import lower_graph
from .preview import Preview

__all__ = ["MismatchError", "Preview", "kernels_for", "lower_graph", "run_with"]

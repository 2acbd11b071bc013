"""All that a pass asks of a graph: what a node is (`nodes`), and what it does besides computing (`effects`)."""

from .effects import (
    Writes,
    aliases,
    is_pure,
    is_returned,
    is_unseen_after,
    maker,
    only_feeds,
    remove_dead_code,
    storages,
    written_by,
)
from .nodes import (
    ALLOCATIONS,
    Decline,
    arguments,
    aten,
    descendants,
    fake_mode_of,
    is_pointwise,
    is_size,
    is_tensor,
    is_weight_only_product,
    number,
    op_name,
    schema_of,
    shape,
    value,
)

__all__ = [
    "ALLOCATIONS", "Decline", "Writes", "aliases", "arguments", "aten", "descendants", "fake_mode_of", "is_pointwise",
    "is_pure", "is_returned", "is_size", "is_tensor", "is_unseen_after", "is_weight_only_product", "maker", "number",
    "only_feeds", "op_name", "remove_dead_code", "schema_of", "shape", "storages", "value", "written_by",
]  # fmt: skip

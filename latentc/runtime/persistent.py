"""Metadata at fixed addresses, for an engine that captures CUDA graphs itself."""

from collections.abc import Hashable, Iterator, Mapping

from torch import Tensor

from .batch import Batch
from .builders import Builder, StepMetadata, build_metadata


class PersistentMetadata:
    """One set of buffers for each padded size and each draft step. None is ever freed: a graph may point to it."""

    def __init__(self, builders: Mapping[str, Builder]) -> None:
        self.builders = dict(builders)
        self._buffers: dict[Hashable, StepMetadata] = {}

    def refresh(self, batch: Batch, draft_step: int = 0, checked: bool = False) -> StepMetadata:
        """Overwrites, without synchronising, all of the buffers for this size and step, and returns them."""
        fresh = build_metadata(self.builders, batch, checked)
        size = batch.positions.shape, batch.block_table.shape, batch.block_size, batch.positions.device
        kept = self._buffers.setdefault((size, draft_step), fresh)
        if kept is not fresh:
            for buffer, new in zip(_tensors(kept), _tensors(fresh), strict=True):
                buffer.copy_(new)
        return kept


def _tensors(metadata: StepMetadata) -> Iterator[Tensor]:
    yield from metadata.slots.values()
    for group in metadata.reads.values():
        yield from (field for field in group if field is not None)

"""Tile shapes of the kernels that read packed weights."""

from collections.abc import Iterator
from typing import NamedTuple

from ..ir.weights import ROW_GROUP
from ..kernels.specs import Schedule, WeightLayout, padded


class Tile(NamedTuple):
    rows: int
    channels: int  # rows of the weights; gate and up take half each
    depth: int  # the input values in one run
    parts: int  # runs a step, each on a warp of its own; with 1, the warps share the channels out instead
    warps: int
    stages: int

    def schedule(self, matrices: int = 1) -> Schedule:
        return Schedule(rows=self.rows, keys=self.channels // matrices, warps=self.warps, stages=self.stages)


# For Hopper, in bf16 at DeepSeek-V3's sizes, by the most rows that they suit. `benchmarks.packed_tiles` times others.
EIGHT_BIT = {
    8: Tile(8, 32, 128, 4, 4, 4),
    16: Tile(16, 32, 128, 4, 4, 3),
    32: Tile(32, 64, 128, 1, 4, 4),
    64: Tile(64, 64, 128, 1, 4, 4),
    128: Tile(128, 64, 64, 1, 4, 4),
}
FOUR_BIT = {
    8: Tile(8, 32, 256, 2, 2, 3),
    16: Tile(16, 32, 256, 2, 2, 3),
    32: Tile(32, 64, 128, 1, 4, 4),
    64: Tile(64, 64, 128, 1, 4, 4),
    128: Tile(128, 64, 64, 1, 4, 4),
    256: Tile(256, 128, 64, 1, 8, 4),
}
# One token's experts make too few programs to fill the card with two warps each. For gate and up, then for down.
FOUR_BIT_ONE_TOKEN = Tile(8, 32, 256, 4, 4, 3), Tile(8, 16, 256, 2, 2, 3)
# For experts whose scales span a step of 128. The shorter tile wins until half of them need it twice.
DEEP_EXPERTS = Tile(64, 128, 128, 1, 4, 3), Tile(128, 64, 128, 1, 4, 3)
FP8_PRODUCTS = Tile(128, 128, ROW_GROUP, 1, 8, 4)
# A launch that starts early finds the card unevenly busy. This tile is too large for one multiprocessor to get three.
TWO_AT_A_TIME = EIGHT_BIT[8]._replace(stages=5)
HEADS_PREFILL = Tile(128, 128, 128, 1, 8, 3)
HEADS_TRANSPOSED = Tile(16, 128, 128, 1, 8, 3)
# A batch-invariant product takes the tile of so many rows.
INVARIANT_ROWS = 32
# fp32 products are unrolled into scalar instructions, and large tiles take minutes to compile.
FLOAT32 = Tile(16, 32, 32, 1, 4, 2)


def tile_for(rows: int, code: str, itemsize: int, fp8_rows: bool) -> Tile:
    if fp8_rows:
        return FP8_PRODUCTS
    if itemsize == 4:
        return FLOAT32
    table = EIGHT_BIT if code == "e4m3" else FOUR_BIT
    return table[min((most for most in table if rows <= most), default=max(table))]


def experts_tile_for(rows: int, packing: WeightLayout, itemsize: int, fp8_rows: bool) -> Tile:
    """`rows` is twice the mean."""
    tile = tile_for(rows, packing.code, itemsize, fp8_rows)
    return (
        DEEP_EXPERTS[rows >= 128]
        if tile == EIGHT_BIT[128] and packing.code == "e4m3" and packing.group >= 128
        else tile
    )


def heads_tile_for(rows: int, code: str, itemsize: int, transposed: bool) -> Tile:
    if itemsize == 4:
        return FLOAT32
    if rows > 32:
        return HEADS_PREFILL
    tile = HEADS_TRANSPOSED if transposed else tile_for(rows, code, itemsize, False)
    # A head's matrix is one step deep, so only more programs hide the wait for it.
    return tile._replace(channels=16) if tile == EIGHT_BIT[8] else tile


def shrinking(best: Tile, inputs: int) -> Iterator[Tile]:
    """`best`, cut to this width, and then ever smaller tiles in case it exceeds the card's shared memory."""
    depth = min(best.depth, max(32, padded(-(-inputs // best.parts))))
    tile = best._replace(depth=depth)
    while True:
        yield tile
        if tile.stages > 2:
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.depth > 32:
            tile = tile._replace(depth=tile.depth // 2)
        else:
            return

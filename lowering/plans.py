"""How an attention's work is shared among programs. `kernels/steps/plan.py` carries this out on the card."""

import functools
import math
from typing import NamedTuple

from ..ir.attention import Attention
from ..kernels.specs import AttentionSpec, HopperFewRowsSpec
from ..kernels.steps.plan import FIXED_SPLIT_KEYS, LONGEST_LINE, MOST_BALANCED, MOST_SPLITS
from ..kernels.targets import Target
from . import operands
from .schedules import ceil_div

# Starting and finishing a block takes about as long as this many tiles, and so does the merge.
OVERHEAD_TILES = 3
# Going on to another block costs more, because its first loads queue behind those of every other program.
RESTART_TILES = 8
# Unless those loads start while the block before is still in hand.
OVERLAPPED_RESTART_TILES = 1
FIXED_SPLITS = 32
_LARGEST_TEAM = 8
# With more blocks than this to a multiprocessor, the card's own scheduler evens them out.
_MOST_BALANCED_WAVES = 16
# What one multiprocessor reads with the schedule for 16 rows, in bytes a second. Half of an H100's fill its memory.
_FEWEST_ROWS_RATE = 52e9


class SplitPlan(NamedTuple):
    blocks: int
    team_size: int
    grid_splits: int = 1
    teams: int = 0  # among which the card balances the work; with 0, every block is cut into `grid_splits`
    overhead: int = 0
    heads_abreast: int = 1

    @property
    def programs(self) -> int:
        return self.team_size * (self.teams or self.grid_splits)


def plan_for(op: Attention, spec: AttentionSpec, key_limit: int, target: Target) -> SplitPlan:
    multiprocessors = target.multiprocessors
    blocks = operands.block_count(op, spec.heads, spec.schedule.rows)
    programs = blocks * op.q.shape[2] // spec.heads
    if spec.invariant:
        return SplitPlan(blocks, programs, fixed_split_count(key_limit))
    tiles = ceil_div(key_limit, spec.schedule.keys)
    queries = op.q.shape[1] if op.query_start_loc is None else 1
    team_size = ceil_div(queries * spec.heads, spec.schedule.rows)
    if (
        spec.balances
        and tiles > OVERHEAD_TILES
        and team_size <= min(_LARGEST_TEAM, multiprocessors)
        and 1 < op.sequence_count < MOST_BALANCED.value
        and blocks <= _MOST_BALANCED_WAVES * multiprocessors
        and blocks * (tiles + RESTART_TILES) < LONGEST_LINE.value
    ):
        teams = team_count(op.sequence_count, min(multiprocessors // team_size, MOST_SPLITS.value))
        restart = OVERLAPPED_RESTART_TILES if isinstance(spec, HopperFewRowsSpec) else RESTART_TILES
        # Where several teams share each sequence, all pay the overhead alike.
        return SplitPlan(blocks, team_size, teams=teams, overhead=restart * (teams < 4 * op.sequence_count))
    # Enough heads that long blocks start two waves before the end, and so few that their keys stay in the L2 cache.
    abreast = min(programs // blocks, ceil_div(2 * multiprocessors * op.sequence_count, blocks))
    is_lone = programs == 1 and isinstance(spec, HopperFewRowsSpec) and spec.rows == 16 and spec.bulk_copies
    if is_lone and multiprocessors // 2 * _FEWEST_ROWS_RATE >= target.bytes_per_second:
        # More splits would only lengthen the merge.
        multiprocessors //= 2
    # A batch-invariant call that comes this far is in expanded form, and sums each row's keys in one go.
    splits = 1 if op.batch_invariant else split_count(programs, tiles, multiprocessors)
    return SplitPlan(blocks, programs, splits, heads_abreast=abreast)


def fixed_split_count(key_limit: int) -> int:
    return min(FIXED_SPLITS, math.isqrt((key_limit - 1) // FIXED_SPLIT_KEYS.value) + 1)


def team_count(sequences: int, most: int) -> int:
    """A few teams are given up if that makes the cuts of an even batch fall between its sequences."""
    aligned = (teams for teams in range(most, most * 9 // 10, -1) if teams % sequences == 0 or sequences % teams == 0)
    return next(aligned, most)


@functools.lru_cache(4096)
def split_count(programs: int, tiles: int, multiprocessors: int) -> int:
    """Into how many parts to cut each block's keys. The kernel cuts the live keys; `tiles` only bounds them."""
    tiles = min(tiles, 512)

    def duration(splits: int) -> int:
        waves = ceil_div(programs * splits, multiprocessors)
        return waves * (ceil_div(tiles, splits) + OVERHEAD_TILES) + OVERHEAD_TILES * (splits > 1)

    return min(range(1, max(1, min(MOST_SPLITS.value, tiles, 4 * multiprocessors // programs)) + 1), key=duration)

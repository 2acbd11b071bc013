"""What the expert kernels share. A pair is one token together with one of its `top_k` experts."""

import triton
import triton.language as tl

from .arguments import Matrices


@triton.jit
def load_ids(spec: tl.constexpr, ids: Matrices, pair: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    address = ids.base + (pair // spec.top_k).to(tl.int64) * ids.by_row + pair % spec.top_k * ids.by_column
    return tl.load(address, mask=pair < pairs, other=-1)


@triton.jit
def scan_pairs(spec: tl.constexpr, ids: Matrices, pairs: tl.tensor, block: tl.tensor) -> tuple:
    """The expert of `block`, how many of its pairs the block takes, and their running count over all pairs."""
    every = tl.arange(0, spec.scanned)
    chosen = load_ids(spec, ids, every, pairs)
    chosen = tl.where((chosen >= 0) & (chosen < spec.experts), chosen, -1).to(tl.int32)
    # With fewer pairs than experts there is a block for each pair, and an expert's first pair serves them all.
    by_pair = pairs < spec.experts
    expert = tl.where(by_pair, tl.sum(tl.where(every == block, chosen, 0)), block)
    seen = tl.cumsum(((chosen == expert) & (chosen >= 0)).to(tl.int32), 0)
    count = tl.where(by_pair & (tl.sum(tl.where(every == block, seen, 0)) != 1), 0, tl.max(seen))
    return expert, count, seen


@triton.jit
def nth_pairs(seen: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """The pairs at which the running count passes each of `numbers`."""
    return tl.sum((seen[None, :] <= numbers[:, None]).to(tl.int32), 1)


@triton.jit
def count_blocks(spec: tl.constexpr, starts: tl.tensor, every: tl.tensor) -> tuple:
    """For `every` expert, its first and last place in the order, and how many blocks those fill."""
    low = tl.load(starts + every, mask=every < spec.experts, other=0)
    high = tl.load(starts + every + 1, mask=every < spec.experts, other=0)
    return low, high, tl.cdiv(high - low, spec.rows)


@triton.jit
def sorted_block(spec: tl.constexpr, starts: tl.tensor, block: tl.tensor, every: tl.tensor) -> tuple:
    """The expert of `block`, or `spec.experts` or more for a spare block, and its first and last place in the order."""
    low, high, blocks = count_blocks(spec, starts, every)
    blocks_so_far = tl.cumsum(blocks, 0)
    expert = tl.sum((blocks_so_far <= block).to(tl.int32), 0)
    first = tl.sum(tl.where(every == expert, low + (block - blocks_so_far + blocks) * spec.rows, 0), 0)
    return expert, first, tl.sum(tl.where(every == expert, high, 0), 0)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if ACTIVATION == "silu":
        gate = gate / (1 + tl.exp(-gate))
    elif ACTIVATION == "gelu":
        gate = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        gate = gate / (1 + tl.exp(-1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)))
    else:
        gate = tl.where(gate < 0, 0.0, gate)
    return gate * up


@triton.jit
def gate_and_up_channels(COLUMNS: tl.constexpr) -> tuple:
    """For twice `COLUMNS` channels, each one's column and whether it is an up channel.

    They alternate in eights, so that a product leaves a column's gate and up values in one thread.
    """
    lane = tl.arange(0, 2 * COLUMNS)
    return lane // 16 * 8 + lane % 8, lane // 8 % 2 == 1


@triton.jit
def split_gate_and_up(both: tl.tensor) -> tuple:
    COLUMNS: tl.constexpr = both.shape[0] // 2
    ROWS: tl.constexpr = both.shape[1]
    gate, up = both.reshape(COLUMNS // 8, 2, 8, ROWS).permute(0, 2, 3, 1).split()
    return gate.reshape(COLUMNS, ROWS), up.reshape(COLUMNS, ROWS)

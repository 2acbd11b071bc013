"""Products of a single row, which need no matrix unit. Weights go straight to registers, and are read only once.

So they are the first to leave the L2 cache, which then keeps what a step's small kernels wait for: code and norms.
"""

import triton
import triton.language as tl

from ..steps.arguments import Computed, Matrices
from ..steps.experts import gated
from ..steps.queries import QueryRows
from .experts import ExpertOperands, weight_row
from .projections import Output, choose_weight


@triton.jit
def load_once(addresses: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(addresses, mask=wanted, other=0.0, eviction_policy="evict_first")


@triton.jit
def row_product(
    spec: tl.constexpr, row: tl.tuple, channels: tl.tensor, WIDTH: tl.constexpr, COMPUTED: tl.constexpr = False
) -> tl.tensor:
    """In fp32, with each of the weight's rows that start at `channels`."""
    depth, acc = tl.arange(0, spec.depth)[None, :], tl.zeros([channels.shape[0], spec.depth], tl.float32)
    for first in tl.range(0, WIDTH, spec.depth):
        wanted = depth < (spec.depth if WIDTH % spec.depth == 0 else WIDTH - first)
        weights = load_once(channels[:, None] + first + depth, wanted)
        if not COMPUTED:
            values = tl.load(row.base + first + depth, mask=wanted, other=0.0)
        else:
            token = tl.zeros([1], tl.int32)
            values = row.formula(row, QueryRows(token, token == 0, 0, token, 0), first + tl.arange(0, spec.depth))
        acc += weights.to(tl.float32) * values.to(weights.dtype).to(tl.float32)
    return tl.sum(acc, 1)


@triton.jit
def project_row(spec: tl.constexpr, rows: Computed, weight: Output) -> None:
    own, column = choose_weight(spec, weight, tl.program_id(0))
    channels = own.base + tl.minimum(column, own.columns - 1) * spec.width
    product = row_product(spec, rows, channels, spec.width, rows.formula is not None)
    tl.store(own.out + column, product.to(own.out.dtype.element_ty), mask=column < own.columns)


@triton.jit
def row_experts_up(spec: tl.constexpr, routed: ExpertOperands, shared: ExpertOperands, ids: Matrices) -> None:
    """The shared experts' weights may be in the L2 cache. Their programs are spread out, so the memory never idles."""
    program = tl.program_id(0)
    if shared.base is not None:
        SHARED_BLOCKS: tl.constexpr = (spec.shared.columns + spec.keys - 1) // spec.keys
        if (program % spec.spread == 0) & (program < SHARED_BLOCKS * spec.spread):
            gate_channels(spec, spec.shared, shared, 0, 0, program // spec.spread)
            return
        program -= tl.minimum(program // spec.spread + 1, SHARED_BLOCKS)
    BLOCKS: tl.constexpr = (spec.routed.columns + spec.keys - 1) // spec.keys
    expert = tl.load(ids.base + program // BLOCKS * ids.by_column).to(tl.int64)
    if (expert >= 0) & (expert < spec.experts):
        gate_channels(spec, spec.routed, routed, expert, program // BLOCKS, program % BLOCKS)


@triton.jit
def gate_channels(
    spec: tl.constexpr, kind: tl.constexpr, given: ExpertOperands, expert: tl.tensor, slot: tl.tensor, block: tl.tensor
) -> None:
    lane = tl.arange(0, 2 * spec.keys)
    channel = tl.minimum(block * spec.keys + lane // 2, kind.columns - 1).to(tl.int64)
    starts = tl.where(lane % 2 == 0, weight_row(given.weight, expert, channel), weight_row(given.up, expert, channel))
    gate, up = row_product(spec, given, tl.multiple_of(starts, 16), kind.inputs).reshape(spec.keys, 2).split()
    column, result = block * spec.keys + tl.arange(0, spec.keys), gated(gate, up, spec.activation, kind.limit)
    tl.store(given.out + slot * kind.columns + column, result.to(spec.element), mask=column < kind.columns)


@triton.jit
def row_experts_down(
    spec: tl.constexpr, routed: ExpertOperands, shared: ExpertOperands, ids: Matrices, weights: Matrices
) -> None:
    """One column of the whole sum. Of what it reads, the launch before it writes only the activations."""
    channel, slot = tl.program_id(0).to(tl.int64), tl.arange(0, spec.rows)[:, None]
    depth = tl.arange(0, spec.depth)[None, :]
    expert = tl.load(ids.base + slot * ids.by_column, mask=slot < spec.top_k, other=-1).to(tl.int64)
    is_pair = (expert >= 0) & (expert < spec.experts)
    share = tl.load(weights.base + slot * weights.by_column, mask=slot < spec.top_k, other=0.0).to(tl.float32)
    starts, own, others = weight_row(routed.weight, expert, channel), (), ()
    for first in tl.static_range(0, spec.routed.inputs, spec.depth):
        own += (load_once(starts + first + depth, is_pair & (first + depth < spec.routed.inputs)),)
    if shared.base is not None:
        place = slot * spec.depth + depth
        for first in tl.static_range(0, spec.shared.inputs, place.numel):
            row = weight_row(shared.weight, 0, channel)
            others += (load_once(row + first + place, first + place < spec.shared.inputs),)
    if spec.overlaps_launch:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    acc = tl.zeros([spec.rows, spec.depth], tl.float32)
    for step in tl.static_range(len(own)):
        column = step * spec.depth + depth
        values = tl.load(routed.base + slot * spec.routed.inputs + column, is_pair & (column < spec.routed.inputs), 0.0)
        acc += own[step].to(tl.float32) * values.to(tl.float32)
    acc *= tl.where(is_pair, share, 0.0)
    for step in tl.static_range(len(others)):
        column = step * place.numel + place
        values = tl.load(shared.base + column, mask=column < spec.shared.inputs, other=0.0)
        acc += others[step].to(tl.float32) * values.to(tl.float32)
    tl.store(routed.out + channel, tl.sum(acc).to(spec.element))

"""Many rows by each head's matrix of e4m3 codes, whose scales span whole blocks of 128 x 128.

A program widens its channels' codes once and keeps them in registers, which leaves shared memory to the rows that
stream past. Scales apply to the products, so no weight is rounded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..steps.arguments import Matrices, WeightPointers
from ..steps.codes import scale_values
from .common import across, allocate_tiles, copy_rows, down, sync_warps


@gluon.constexpr_function
def line_layout(warps: int, width: int, per_thread: int = 8) -> gl.BlockedLayout:
    """Each thread takes 16 bytes of a row."""
    threads = width // per_thread
    return gl.BlockedLayout([1, per_thread], [32 // threads, threads], [warps, 1], [1, 0])


@gluon.jit
def prefill_heads(spec: gl.constexpr, source: Matrices, weight: WeightPointers, out: Matrices, rows: gl.tensor) -> None:
    """A product has 16 channels for each warp, and a run of 128 inputs. The programs of a head take tiles in turn."""
    WARPS: gl.constexpr = spec.schedule.warps
    CHANNELS: gl.constexpr = 16 * WARPS
    RUNS: gl.constexpr = spec.inputs // 128
    PRODUCTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, spec.rows, 16])
    RESULTS: gl.constexpr = line_layout(WARPS, CHANNELS)
    head = (gl.program_id(0) // (spec.outputs // spec.keys)).to(spec.index_type)
    first_channel = gl.program_id(0) % (spec.outputs // spec.keys) * spec.keys
    first_row, stride = gl.program_id(1) * spec.rows, gl.num_programs(1) * spec.rows
    ring = allocate_tiles(spec, [spec.stages * RUNS, spec.rows, 128])
    for stage in gl.static_range(spec.stages - 1):
        copy_head_rows(spec, source, head, first_row + stage * stride, rows, ring, stage)
    blocks = ()
    for channel in gl.static_range(0, spec.keys, CHANNELS):
        for run in gl.static_range(RUNS):
            blocks += (widen_block(spec, weight, head, first_channel + channel, run, PRODUCTS),)

    nothing = gl.zeros([CHANNELS, spec.rows], gl.float32, PRODUCTS)
    for step in range(gl.cdiv(rows - first_row, stride)):
        first = first_row + step * stride
        async_copy.wait_group(spec.stages - 2)
        fence_async_shared()
        sync_warps()
        ahead = spec.stages - 1
        copy_head_rows(spec, source, head, first + ahead * stride, rows, ring, (step + ahead) % spec.stages)
        row = (first + down(spec.rows, RESULTS)).to(spec.index_type)
        targets = out.base + head * out.by_matrix + first_channel + row * out.by_row
        for group in gl.static_range(spec.keys // CHANNELS):
            acc = nothing
            for run in gl.static_range(RUNS):
                codes, scale = blocks[group * RUNS + run]
                values = ring.index(step % spec.stages * RUNS + run).permute((1, 0))
                pending = warpgroup_mma(codes, values, nothing, use_acc=False, is_async=True)
                acc += warpgroup_mma_wait(0, deps=[pending]) * scale
            result = gl.convert_layout(acc.to(spec.element).permute(1, 0), RESULTS)
            column = group * CHANNELS + across(CHANNELS, RESULTS)
            gl.store(targets[:, None] + column[None, :], result, (row < rows)[:, None])
    async_copy.wait_group(0)


@gluon.jit
def copy_head_rows(
    spec: gl.constexpr, source: Matrices, head: gl.tensor, first: gl.tensor, rows: gl.tensor,
    ring: gl.shared_memory_descriptor, stage: gl.tensor,
) -> None:  # fmt: skip
    LAYOUT: gl.constexpr = line_layout(spec.schedule.warps, 128)
    RUNS: gl.constexpr = spec.inputs // 128
    row = (first + down(spec.rows, LAYOUT)).to(spec.index_type)
    starts = (source.base + head * source.by_matrix + row * source.by_row)[:, None] + across(128, LAYOUT)[None, :]
    for run in gl.static_range(RUNS):
        copy_rows(ring.index(stage * RUNS + run), starts + 128 * run, mask=(row < rows)[:, None])
    async_copy.commit_group()


@gluon.jit
def widen_block(
    spec: gl.constexpr, weight: WeightPointers, head: gl.tensor, channel: gl.tensor, RUN: gl.constexpr,
    PRODUCTS: gl.constexpr,
) -> tuple:  # fmt: skip
    """The left operand of one product, and its scale."""
    CHANNELS: gl.constexpr = 16 * spec.schedule.warps
    HEIGHT: gl.constexpr = 128 if spec.transposed else CHANNELS
    WIDTH: gl.constexpr = CHANNELS if spec.transposed else 128
    LAYOUT: gl.constexpr = line_layout(spec.schedule.warps, WIDTH, 16)
    top, left = (128 * RUN, channel) if spec.transposed else (channel, 128 * RUN)
    row = (top + down(HEIGHT, LAYOUT)).to(spec.index_type)
    starts = weight.base + head * weight.by_matrix + row * weight.by_row + left
    codes = gl.load(starts[:, None] + across(WIDTH, LAYOUT)[None, :]).to(gl.float8e4nv, bitcast=True).to(spec.element)
    scales = weight.scales.base + head * weight.scales.by_matrix
    scale = gl.load(scales + top // spec.packing.block_rows * weight.scales.by_row + left // spec.packing.group)
    codes = gl.convert_layout(codes.permute(1, 0) if spec.transposed else codes, gl.DotOperandLayout(0, PRODUCTS, 2))
    return codes, scale_values(scale, spec.packing.scale, True)

"""Products with weights that are read as they are stored. A channel is one row of a weight, and gives one output."""

import triton
import triton.language as tl

from .codes import code_values, e4m3_as_bfloat16, e4m3_values, nibbles_as_bfloat16, scale_values


@triton.jit
def repeated(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Each element so many times over, along the last axis."""
    wide = tl.expand_dims(x, -1).broadcast_to(x.shape + [TIMES])  # noqa: RUF005 (Triton has no starred expressions)
    return wide.reshape(x.shape[:-1] + [x.shape[-1] * TIMES])  # noqa: RUF005


@triton.jit
def offsets_in_step(COUNT: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """Numbers `PARTS` runs of `COUNT`, as `[PARTS, 1, COUNT]` or, for one run, as `[1, COUNT]`."""
    if PARTS == 1:
        offsets = tl.arange(0, COUNT)[None, :]
    else:
        offsets = tl.arange(0, PARTS)[:, None, None] * COUNT + tl.arange(0, COUNT)[None, None, :]
    return offsets


@triton.jit
def load_runs(
    starts: tl.tensor, first: tl.tensor, offsets: tl.tensor, END: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """Element `first + offsets` after each of `starts`, and 0 from `END` on. `WHOLE` promises that none is that far."""
    pointers = starts[:, None] + offsets + first
    return tl.load(pointers) if WHOLE else tl.load(pointers, mask=offsets < END - first, other=0.0)


@triton.jit
def load_scales(
    spec: tl.constexpr, packing: tl.constexpr, scales: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In fp32, those of `PARTS` runs of `DEPTH` values from `first`: one for each group of a run, and at least one."""
    GROUP: tl.constexpr = packing.group
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    if GROUP < DEPTH:
        offsets = offsets_in_step(DEPTH // GROUP, PARTS)
        first_group = first // (DEPTH * PARTS) * (DEPTH * PARTS // GROUP)
        stored = load_runs(scales, first_group, offsets, GROUPS, WIDTH % (DEPTH * PARTS) == 0)
    else:
        stored = tl.load(scales[:, None] + tl.minimum((first + offsets_in_step(1, PARTS) * DEPTH) // GROUP, GROUPS - 1))
    return scale_values(stored, packing.scale, spec.native_fp8)


@triton.jit
def load_weights(
    spec: tl.constexpr, codes: tl.tensor, scales: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """In fp32, `DEPTH` values from `first` of the channels that start at `codes` and `scales`."""
    PER_BYTE: tl.constexpr = spec.packing.per_byte
    offsets = offsets_in_step(DEPTH // PER_BYTE, 1)
    stored = load_runs(codes, first // DEPTH * (DEPTH // PER_BYTE), offsets, WIDTH // PER_BYTE, WIDTH % DEPTH == 0)
    factors = load_scales(spec, spec.packing, scales, first, WIDTH, DEPTH, 1)
    return code_values(stored, spec.packing.code, spec.native_fp8) * repeated(factors, min(spec.packing.group, DEPTH))


@triton.jit
def add_product(spec: tl.constexpr, acc: tl.tensor, computed: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`acc + computed @ other`, for a left operand that each step of a loop computes anew."""
    acc = tl.dot(computed.to(spec.element), other, acc, input_precision=spec.precision)
    if spec.awaits_products:
        # Reading the sum makes Triton wait for it. The assembler drops the move.
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, is_pure=True, pack=1)
    return acc


@triton.jit
def packed_product(
    spec: tl.constexpr, packing: tl.constexpr, rows: tl.tensor, is_row: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[channels, rows]` in fp32, from pointers to where each row, each channel and the scales of each start.

    The channels take the product's long side, so codes are widened in registers and a few rows need little padding.
    """
    STEP: tl.constexpr = spec.depth * spec.parts
    WHOLE: tl.constexpr = WIDTH % STEP == 0
    IN_PAIRS: tl.constexpr = spec.in_pairs and packing.widens_exactly
    offsets = offsets_in_step(spec.depth, spec.parts)
    code_offsets = offsets_in_step(spec.depth // packing.per_byte, spec.parts)
    CHANNELS: tl.constexpr = codes.shape[0]
    acc = tl.zeros([CHANNELS, spec.rows] if spec.parts == 1 else [spec.parts, CHANNELS, spec.rows], tl.float32)
    for step in tl.range(0, (WIDTH + STEP - 1) // STEP, num_stages=spec.stages):
        first = step * STEP
        wanted = is_row[:, None] if WHOLE else is_row[:, None] & (offsets < WIDTH - first)
        values = tl.trans(tl.load(rows[:, None] + offsets + first, mask=wanted, other=0))
        stored = load_runs(codes, step * (STEP // packing.per_byte), code_offsets, WIDTH // packing.per_byte, WHOLE)
        if packing.code == "float":
            acc = tl.dot(stored, values, acc, input_precision=spec.precision)
        else:
            factors = load_scales(spec, packing, scales, first, WIDTH, spec.depth, spec.parts)
            if IN_PAIRS and packing.code != "e4m3":
                factors = repeated(factors, min(packing.group, spec.depth) // 2)
                acc = add_product(spec, acc, nibbles_as_bfloat16(stored, factors, packing.code), values)
            elif packing.group < spec.depth:
                weights = code_values(stored, packing.code, spec.native_fp8) * repeated(factors, packing.group)
                acc = add_product(spec, acc, weights, values)
            else:
                weights = e4m3_as_bfloat16(stored) if IN_PAIRS else code_values(stored, packing.code, spec.native_fp8)
                acc += tl.dot(weights.to(spec.element), values, input_precision=spec.precision) * factors
    return acc if spec.parts == 1 else tl.sum(acc, 0)


@triton.jit
def fp8_product(
    spec: tl.constexpr, packing: tl.constexpr, rows: tl.tensor, row_scales: tl.tensor, codes: tl.tensor,
    scales: tl.tensor, is_other: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `packed_product`, for rows in e4m3 with a scale for each 128 values.

    Either a channel has a single scale, or the channels lie in one row of blocks, and those that are `is_other` in a
    second. So a step rescales by a few numbers a thread, as it must to keep up with the products.
    """
    offsets = offsets_in_step(128, 1)
    if spec.native_fp8:
        # Cast after the load, a tile would pass through registers on its way to the product.
        rows, codes = rows.to(tl.pointer_type(tl.float8e4nv)), codes.to(tl.pointer_type(tl.float8e4nv))
    if packing.group < WIDTH:
        addresses = scales.to(tl.int64)
        own = tl.max(tl.where(is_other, 0, addresses), 0).to(scales.dtype)
        other = tl.max(tl.where(is_other, addresses, 0), 0)
        other = tl.where(other == 0, own.to(tl.int64), other).to(scales.dtype)
    acc = tl.zeros([rows.shape[0], codes.shape[0]], tl.float32)
    for step in tl.range(0, (WIDTH + 127) // 128, num_stages=spec.stages):
        values = load_runs(rows, step * 128, offsets, WIDTH, WIDTH % 128 == 0)
        stored = tl.trans(load_runs(codes, step * 128, offsets, WIDTH, WIDTH % 128 == 0))
        factors = tl.load(row_scales + step)[:, None]
        if packing.group < WIDTH:
            own_factors = factors * scale_values(tl.load(own + step), packing.scale, spec.native_fp8)
            other_factors = factors * scale_values(tl.load(other + step), packing.scale, spec.native_fp8)
            factors = tl.where(is_other[None, :], other_factors, own_factors)
        if spec.native_fp8:
            product = tl.dot(values, stored)
        else:
            product = tl.dot(e4m3_values(values, False).to(tl.float16), e4m3_values(stored, False).to(tl.float16))
        acc += product * factors
    acc = tl.trans(acc)
    return (
        acc if packing.group < WIDTH else acc * scale_values(tl.load(scales[:, None]), packing.scale, spec.native_fp8)
    )

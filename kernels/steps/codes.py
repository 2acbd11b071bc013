"""Codes and scales of 8-bit caches and packed weights. Codes arrive as bytes, and a byte's low four bits come first."""

import triton
import triton.language as tl


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    # Integer arithmetic rounds to nearest even alike on every card, with or without an FP8 type.
    bits = tl.abs(x).to(tl.int32, bitcast=True)
    normal = (bits + 0x7FFFF + ((bits >> 20) & 1) - (120 << 23)) >> 20
    # Next to 2^14, an fp32's last place is e4m3's smallest step.
    subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
    code = tl.where(x != x, 0x7F, tl.where(tl.abs(x) < 0.015625, subnormal, normal))
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def encode_e2m1(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The code nearest to `x / scale`, or on a tie the even one. A scale of NaN gives 0."""
    size = tl.abs(x)
    code = tl.where((x.to(tl.int32, bitcast=True) < 0) & (scale == scale), 8, 0)
    code += (size > 0.25 * scale).to(tl.int32) + (size >= 0.75 * scale) + (size > 1.25 * scale) + (size >= 1.75 * scale)
    code += (size > 2.5 * scale).to(tl.int32) + (size >= 3.5 * scale) + (size > 5.0 * scale)
    return code.to(tl.uint8)


@triton.jit
def e4m3_values(codes: tl.tensor, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """In fp32."""
    if NATIVE_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # Placed in an fp16's low exponent bits, a code is its value over 2^8, subnormals included.
        bits = codes.to(tl.uint16)
        small = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        values = small.to(tl.float32) * 256.0
    return values


@triton.jit
def decode_e4m3(codes: tl.tensor, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """As `e4m3_values`, but NaN stays NaN on every card. A cache may hold one, and a weight may not."""
    values = e4m3_values(codes, NATIVE_FP8)
    return values if NATIVE_FP8 else tl.where((codes & 0x7F) == 0x7F, float("nan"), values)


@triton.jit
def code_values(codes: tl.tensor, CODE: tl.constexpr, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """In fp32. Of 4-bit codes there are twice as many as bytes."""
    if CODE == "e4m3":
        values = e4m3_values(codes, NATIVE_FP8)
    else:
        nibbles = tl.interleave(codes & 15, codes >> 4).to(tl.uint16)
        if CODE == "int4":
            values = nibbles.to(tl.float32) - 8.0
        else:
            small = (((nibbles & 8) << 12) | ((nibbles & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True)
            values = small.to(tl.float32) * 16384.0
    return values


@triton.jit
def scale_values(scales: tl.tensor, SCALE: tl.constexpr, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """In fp32. 8-bit scales arrive as bytes."""
    if SCALE == "e8m0":
        values = (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif SCALE == "e4m3":
        values = e4m3_values(scales, NATIVE_FP8)
    else:
        values = scales.to(tl.float32)
    return values


@triton.jit
def e4m3_as_bfloat16(codes: tl.tensor) -> tl.tensor:
    """By bit operations on two codes at a time, which run at several times the rate of conversions."""
    # In a bf16's low exponent bits a code is its value over 2^120. The permutation also copies its sign upwards.
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 low, high, power, zero;
        mov.b32 power, 0x7B807B80; mov.b32 zero, 0x80008000;
        prmt.b32 low, $2, 0, 0x9180; shl.b32 low, low, 4; and.b32 low, low, 0x87F087F0;
        prmt.b32 high, $2, 0, 0xB3A2; shl.b32 high, high, 4; and.b32 high, high, 0x87F087F0;
        fma.rn.bf16x2 $0, low, power, zero; fma.rn.bf16x2 $1, high, power, zero;
        }""",
        "=r,=r,r",
        [codes],
        tl.bfloat16,
        is_pure=True,
        pack=4,
    )


@triton.jit
def multiply_add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Each 32-bit word holds two bf16 values."""
    words = [a, tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)]
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", words, tl.uint32, True, 1)


@triton.jit
def nibbles_as_bfloat16(codes: tl.tensor, scales: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Each value times its scale, rounded once. `scales` has an fp32 for each byte, which a bf16 must hold exactly."""
    MINUS_ZERO: tl.constexpr = 0x80008000
    # Each byte becomes a word, with one code in each half.
    if CODE == "int4":
        # As the mantissa of 128 a code is worth 128 more, and it is stored 8 too high: multiply by 1, and add -136.
        spread: tl.constexpr = """{
        .reg .b32 high;
        shr.u32 high, $4, 4;
        prmt.b32 $0, $4, high, 0x0400; lop3.b32 $0, $0, 0x000F000F, 0x43004300, 0xEA;
        prmt.b32 $1, $4, high, 0x0501; lop3.b32 $1, $1, 0x000F000F, 0x43004300, 0xEA;
        prmt.b32 $2, $4, high, 0x0602; lop3.b32 $2, $2, 0x000F000F, 0x43004300, 0xEA;
        prmt.b32 $3, $4, high, 0x0703; lop3.b32 $3, $3, 0x000F000F, 0x43004300, 0xEA;
        }"""
        pairs = tl.inline_asm_elementwise(spread, "=&r,=&r,=&r,=&r,r", [codes], tl.uint32, is_pure=True, pack=4)
        values = multiply_add_pairs(pairs, 0x3F803F80, 0xC308C308)
    else:
        # The permutation copies a code's sign upwards. In the low exponent bits, the rest is the value over 2^126.
        spread: tl.constexpr = """{
        .reg .b32 low;
        shl.b32 low, $4, 4;
        prmt.b32 $0, low, $4, 0xC480; prmt.b32 $1, low, $4, 0xD591;
        prmt.b32 $2, low, $4, 0xE6A2; prmt.b32 $3, low, $4, 0xF7B3;
        }"""
        pairs = tl.inline_asm_elementwise(spread, "=&r,=&r,=&r,=&r,r", [codes], tl.uint32, is_pure=True, pack=4)
        values = multiply_add_pairs(pairs << 2 & 0x81C081C0, 0x7E807E80, MINUS_ZERO)
    upper = scales.to(tl.uint32, bitcast=True)
    scaled = multiply_add_pairs(values, upper | (upper >> 16), MINUS_ZERO)
    return tl.interleave(scaled.to(tl.uint16), (scaled >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)

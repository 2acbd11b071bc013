"""Every kernel builds for every supported architecture, within its shared memory, with no card present."""

import dataclasses

import pytest
import torch

from latentc.ir import CacheSlots, KvUpdate, formats
from latentc.kernels.launchers import CrossCompiler
from latentc.kernels.targets import TARGETS
from latentc.lowering import run_with
from tests.cases import attention_case, indexer_case

BF16 = torch.bfloat16
V3 = dict(latent=512, rope=64, page_size=64, dtype=BF16, lengths=(900,), oracle=False)
PREFILL = dict(projected=(128, 128), form="expanded", queries=64, heads=2)
INDEXER = dict(heads=64, width=128, page_size=64, dtype=BF16, k=2048)


def attention(**changes):
    return lambda: attention_case(**V3 | changes)[0]


def indexer(**changes):
    return lambda: indexer_case(**INDEXER | changes)[0]


def write(cache_format, width, row_bytes):
    def build():
        cache = torch.zeros(2, 64, row_bytes, dtype=BF16 if cache_format == formats.PLAIN else torch.uint8)
        caches = formats.split_fp8_rows(cache, width) if cache_format == formats.FP8_ROW else (cache, None)
        return KvUpdate(
            latent_cache=caches[0], rope_cache=caches[1], latent=torch.zeros(3, width, dtype=BF16),
            rope=None if caches[1] is None else torch.zeros(3, 64, dtype=BF16), slot_mapping=torch.arange(3),
            cache_format=cache_format,
        )  # fmt: skip

    return build


def stored_as(cache_format, case):
    """`case` on a cache of zeros in another format."""

    def build():
        op = case()
        if cache_format == formats.PLAIN:
            return dataclasses.replace(
                op, latent_cache=op.cache.to(formats.FP8), rope_cache=op.rope_cache.to(formats.FP8)
            )
        cache = torch.zeros(*op.cache.shape[:2], formats.latent_bytes(cache_format, *op.cache_row), dtype=torch.uint8)
        name = "key_cache" if op.name == "indexer_topk" else "latent_cache"
        return dataclasses.replace(op, **{name: cache}, cache_format=cache_format)

    return build


EVERY_ARCH = {
    "decode, e4m3": stored_as(formats.PLAIN, attention(heads=128)),
    "prefill, e4m3": stored_as(formats.PLAIN, attention(**PREFILL)),
    "sparse, V4": stored_as(formats.FP8_PAGE_V4, attention(heads=64, rope=0, selected=64)),
    "sparse, V4.1": stored_as(formats.FP8_ROW_UE8M0, attention(heads=64, rope=0, selected=64)),
    "sparse, 4-bit": stored_as(formats.FP4_ROW, attention(heads=64, rope=0, selected=64)),
    "indexer, exponents": stored_as(formats.FP8_PAGE_UE8M0, indexer(fp8_query=True)),
    "sparse, with the maximum": lambda: dataclasses.replace(attention(heads=128, selected=64)(), with_maximum=True),
    "sparse, unrounded": lambda: dataclasses.replace(attention(heads=64, selected=64)(), unrounded=True),
    "few rows, with the maximum": lambda: dataclasses.replace(attention(heads=16, selected=64)(), with_maximum=True),
    "store V4": write(formats.FP8_PAGE_V4, 512, 584),
    "store 4-bit": write(formats.FP4_ROW, 512, 288),
    "store e4m3": lambda: dataclasses.replace(
        write(formats.PLAIN, 512, 512)(), latent_cache=torch.zeros(2, 64, 512).to(formats.FP8)
    ),
    "decode, 16 heads": attention(heads=16),
    "decode, 128 heads": attention(heads=128, mask="holes", left_pad=1),
    "decode, 8-bit": attention(heads=128, fp8=True),
    "prefill": attention(**PREFILL),
    "sparse, 8-bit": attention(heads=128, fp8=True, selected=64),
    "indexer, bf16": indexer(queries=4),
    "indexer, scales apart": indexer(scaled=True, fp8_query=True),
    "indexer, 8-bit": indexer(fp8=True, fp8_query=True),
    "write": write(formats.PLAIN, 512, 512),
    "write fp8_row": write(formats.FP8_ROW, 512, 656),
    "write fp8_page": write(formats.FP8_PAGE, 128, 132),
    "slots": lambda: CacheSlots(positions=torch.arange(3)[None], offsets=[torch.tensor(1)], capacity=9, wrap=True),
}
# These differ by shape or option rather than by card, so the card with the least shared memory stands for all.
SMALLEST_ARCH = {
    "256+64, 5 heads, pages of 1": attention(latent=256, heads=5, page_size=1),
    "512+0, 12 heads, pages of 48": attention(rope=0, heads=12, page_size=48),
    "96+24, 20 heads": attention(latent=96, rope=24, heads=20, page_size=16, dtype=torch.float16),
    "32+8, 96 heads": attention(latent=32, rope=8, heads=96, sinks=True, softcap=3.0, mask="additive"),
    "fp32, 1 head": attention(heads=1, dtype=torch.float32),
    "fp32, additive mask": attention(latent=32, rope=16, dtype=torch.float32, mask="additive", queries=2),
    "ragged": attention(queries=[3], heads=16),
    "batch-invariant": lambda: dataclasses.replace(attention(projected=(128, 128))(), batch_invariant=True),
    "prefill, 192+64 and 256": attention(**PREFILL | dict(projected=(192, 256)), fp8=True, mask="bool"),
    "sparse by masking": attention(**PREFILL, selected=64),
    "sparse per head": attention(per_head=(192, 128), selected=64, mask="additive"),
    "indexer, fp32, ragged": indexer(dtype=torch.float32, queries=[1, 2, 3], mask="additive"),
}
# CI builds these for sm_80, which has no 8-bit floats, and for sm_120, which has the least shared memory.
LONGEST = ("decode, 128 heads", "decode, 8-bit", "prefill", "sparse, 8-bit", "indexer, bf16", "indexer, 8-bit")
SLOW = {(name, arch) for name in LONGEST for arch in (90, 100)}
BUILDS = [
    pytest.param(case, arch, id=f"{name}, sm_{arch}", marks=pytest.mark.slow if (name, arch) in SLOW else ())
    for name, case in EVERY_ARCH.items()
    for arch in TARGETS
]
BUILDS += [pytest.param(case, 120, id=f"{name}, sm_120") for name, case in SMALLEST_ARCH.items()]


@pytest.mark.parametrize(("case", "arch"), BUILDS)
@pytest.mark.quick(
    "indexer, 8-bit, sm_80",
    "decode, 16 heads, sm_120",
    "prefill, sm_120",
    "sparse per head",
    "write",
    "slots",
)
def test_builds_within_shared_memory(case, arch):
    compiler = CrossCompiler(TARGETS[arch])
    run_with(case(), compiler)
    assert compiler.binaries
    for binary in compiler.binaries:
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= TARGETS[arch].shared_bytes


@pytest.mark.slow
def test_tiles_shrink_when_the_estimate_is_too_hopeful():
    # The estimate counts the query's 2 bytes a value, but this cache has 4.
    op = attention(heads=16, cache_dtype=torch.float32)()
    compiler = CrossCompiler(dataclasses.replace(TARGETS[80], shared_bytes=130_000))
    run_with(op, compiler)
    assert compiler.binaries[0].metadata.shared <= 130_000

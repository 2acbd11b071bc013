"""Both attention ops against a float64 oracle, on caches whose unused rows hold NaN."""

import dataclasses

import pytest
import torch

from latentc.lowering import operands
from tests.cases import assert_attends, assert_attention, assert_ramp, attention_case

BF16, FP16 = torch.bfloat16, torch.float16
EXPANDED = dict(projected=(32, 24), form="expanded")
ABSORBED = dict(projected=(32, 24), form="absorbed")

DENSE = {
    "decode": {},
    "bf16": dict(dtype=BF16),
    "fp16": dict(dtype=FP16),
    "fp32 cache under bf16 queries": dict(dtype=BF16, cache_dtype=torch.float32),
    "contiguous": dict(page_size=None, dtype=BF16),
    "one buffer": dict(one_buffer=True, page_size=64, dtype=BF16),
    "many splits": dict(lengths=(1500,), page_size=64, dtype=BF16),
    "empty sequences": dict(lengths=(5, 0, 0, 1)),
    "drafts": dict(queries=3, lengths=(37, 150, 2)),
    "left padding": dict(queries=3, left_pad=35, dtype=BF16),
    "ragged": dict(queries=[1, 0, 21, 3], lengths=(37, 9, 150, 3)),
    "256+64, 5 heads, pages of 1": dict(latent=256, rope=64, heads=5, page_size=1, dtype=BF16),
    "512+0, 12 heads, pages of 48": dict(latent=512, rope=0, heads=12, page_size=48, dtype=BF16),
    "96+24, 20 heads": dict(latent=96, rope=24, heads=20, dtype=FP16),
    "32+8, 96 heads": dict(latent=32, rope=8, heads=96, queries=2, dtype=BF16),
    "1 head": dict(heads=1),
    "512+64, 128 heads": dict(latent=512, rope=64, heads=128, page_size=64, dtype=BF16, scale=0.07),
    "bool mask": dict(mask="bool", queries=2),
    "mask only at holes": dict(mask="holes", queries=4, dtype=BF16),
    "additive mask": dict(mask="additive", queries=2),
    "additive mask, bf16": dict(mask="additive", queries=2, dtype=BF16),
    "mask per head": dict(mask="per head"),
    "sinks": dict(sinks=True, lengths=(300, 0)),
    "sinks, no split": dict(sinks=True, lengths=(9, 0)),
    "soft cap": dict(softcap=1.5),
    "negative scale": dict(scale=-0.2),
    "8-bit": dict(fp8=True, latent=256, dtype=BF16),
    "8-bit, odd width": dict(fp8=True, latent=160, page_size=None),
    "absorbed": dict(**ABSORBED, queries=5),
    "expanded": dict(**EXPANDED, queries=70, lengths=(70, 150, 20)),
    "expanded bf16": dict(**EXPANDED, queries=200, lengths=(200, 330), dtype=BF16, page_size=None),
    "expanded, left padding": dict(**EXPANDED, queries=150, lengths=(330,), left_pad=70, dtype=BF16, page_size=128),
    "expanded, no rope": dict(**EXPANDED, queries=9, rope=0, latent=96),
    "expanded, holes": dict(**EXPANDED, queries=40, mask="holes", dtype=FP16),
    "expanded, everything": dict(**EXPANDED, queries=9, mask="per head", sinks=True, softcap=2.0),
    "expanded ragged": dict(**EXPANDED, queries=[1, 0, 41, 3], lengths=(37, 9, 150, 3)),
    "expanded 8-bit": dict(**EXPANDED, queries=9, fp8=True, latent=256, dtype=BF16),
}
SPARSE = {
    "decode": {},
    "bf16, contiguous": dict(dtype=BF16, page_size=None),
    "one sequence, many splits": dict(lengths=(900,), selected=700, dtype=BF16, page_size=64),
    "512+64, 128 heads": dict(latent=512, rope=64, heads=128, dtype=BF16, scale=0.07, selected=100),
    "drafts, short sequence": dict(queries=4, lengths=(0, 2, 90)),
    "ragged": dict(queries=[1, 0, 7, 3], lengths=(37, 9, 150, 3)),
    "masked": dict(mask="bool", left_pad=3, queries=2),
    "additive mask": dict(mask="additive", queries=2),
    "sinks": dict(sinks=True, rope=0),
    "8-bit": dict(fp8=True, latent=512, rope=64, dtype=BF16, scale=0.07),
    "absorbed": dict(**ABSORBED, queries=5),
    "dense kernel": dict(**EXPANDED, queries=40),
    "dense kernel, bf16": dict(**EXPANDED, queries=150, lengths=(300,), dtype=BF16, selected=90),
    "dense kernel, ragged, masked": dict(**EXPANDED, queries=[1, 20], lengths=(37, 150), mask="additive"),
    "per head": dict(per_head=(48, 24), page_size=None),
    "per head, paged, bf16": dict(per_head=(192, 128), dtype=BF16, scale=0.07),
    "per head, dense kernel": dict(per_head=(48, 24), page_size=None, queries=40, lengths=(60, 150), sinks=True),
}
CASES = {f"dense: {name}": case for name, case in DENSE.items()}
CASES |= {f"sparse: {name}": {"selected": 40, **case} for name, case in SPARSE.items()}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_oracle(runner, case):
    op, want = attention_case(**case)
    assert_attends(runner, op, want)


RAMPS = [
    "dense: many splits",
    "dense: left padding",
    "dense: expanded, left padding",
    "sparse: one sequence, many splits",
]


@pytest.mark.parametrize("name", RAMPS)
def test_every_visible_key_is_read_once(runner, name):
    op, want = attention_case(**CASES[name], ramp=True)
    assert_ramp(runner(op), want, op.q.dtype)


@pytest.mark.parametrize(
    "case",
    [
        dict(**ABSORBED, queries=50),
        dict(**ABSORBED, queries=[30, 1, 20]),
        dict(**EXPANDED, queries=20, lengths=(37, 50, 5), page_size=None),
        dict(**ABSORBED, queries=30, selected=20, mask="bool"),
    ],
)
@pytest.mark.quick("reference", "case1")
def test_cutting_work_to_the_scratch_budget_changes_nothing(runner, case, monkeypatch):
    monkeypatch.setattr(operands, "SCRATCH_BYTES", 60_000)
    op, want = attention_case(**case)
    assert_attends(runner, op, want)


@pytest.mark.smoke
def test_distinct_indices_into_one_sequence_need_no_resolving(runner):
    op, _ = attention_case(lengths=(150,), queries=3, selected=40, page_size=None)
    indices = torch.stack([torch.randperm(150)[:40] for _ in range(3)])[None].int()
    indices[0, :, ::7] = -1
    op = dataclasses.replace(op, indices=indices, key_end=None)
    want = tuple(t.double() for t in op.reference())
    assert_attention(runner(dataclasses.replace(op, distinct=True)), want, torch.float32)


@pytest.mark.smoke
def test_a_transposed_cache(runner):
    op, want = attention_case(page_size=None)
    op = dataclasses.replace(op, latent_cache=op.latent_cache.mT.contiguous().mT)
    assert_attention(runner(op), want, torch.float32)

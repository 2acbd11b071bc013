"""The ops on packed weights, in every format."""

import dataclasses

import pytest
import torch

import latentc
from latentc.ir import Project, ProjectHeads
from latentc.ir.weights import Weight
from latentc.kernels.launchers import CrossCompiler, RecordingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import run_with
from tests.cases import Runner, assert_attention, assert_near, attention_case
from tests.kernels.packed_cases import FP8, KINDS, drawn, moe_cases, project_case
from tests.parallel.moe_cases import moe_oracle

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BLOCK, INT4, MXFP4, NVFP4 = (KINDS[name] for name in ("fp8_block", "int4", "mxfp4", "nvfp4"))
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def assert_rows_near(got, want, dtype):
    for row, right in zip(got.cpu(), want, strict=True):
        assert_near(row, right, dtype)


def assert_projected(outs, wanted, dtype):
    for out, want in zip(outs, wanted, strict=True):
        assert_rows_near(out, want, dtype)


@every_kind
@pytest.mark.parametrize(("tokens", "dtype"), [(3, BF16), (40, BF16), (2, FP16), (17, FP32)])
def test_project_with_partial_last_blocks(runner, kind, tokens, dtype):
    op, wanted = project_case(kind, tokens, 608 if tokens < 17 else 160, (150, 16), dtype)
    assert_projected(runner(op), wanted, dtype)


@pytest.mark.parametrize("kind", [BLOCK, INT4, MXFP4], ids=["e4m3", "int4", "e2m1"])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_every_code_in_every_place(runner, kind, dtype):
    # Rows of the identity pick out single weights, which both types hold exactly.
    codes = (torch.arange(256)[:, None] + torch.arange(32)).to(torch.uint8)
    codes = codes.where(codes & 127 != 127, 0) if kind is BLOCK else codes
    width, scales = 32 if kind is BLOCK else 64, [torch.full((1, 1), 0.25, dtype=BF16)]
    given = dict(weights=[codes], scales=scales, weight_format=f"{kind.code}:*x*")
    want = Weight.of(codes, scales, given["weight_format"]).values(FP32).T
    for rows in torch.eye(width, dtype=dtype).split(8):
        assert torch.equal(runner(Project(rows=rows, **given))[0].cpu().float(), rows.float() @ want)


@pytest.mark.parametrize("name", ["fp8_block", "fp8_channel"])
def test_fp8_products_round_each_128_values_of_a_row(runner, name):
    op, exact = project_case(KINDS[name], 130, 288, (144,), products="fp8")
    op.rows[:, :128] *= 1000
    op.rows[5], op.rows[6, 200] = 0, torch.nan
    groups = [group.float() for group in op.rows.split(128, 1)]
    scales = [group.abs().amax(1, keepdim=True).clamp_min(1e-30) / 448 for group in groups]
    rounded = torch.cat([(g / s).to(FP8).double() * s for g, s in zip(groups, scales, strict=True)], 1)
    (out,), want = runner(op), rounded @ op.matrices[0].values(torch.float64).T
    assert out[6].isnan().all() and out.shape == exact[0].shape
    assert_rows_near(torch.cat([out[:6], out[7:]]), torch.cat([want[:6], want[7:]]), BF16)


@pytest.mark.parametrize(
    ("arch", "tokens", "settings", "rounds"),
    [
        (90, 512, {}, True),
        (120, 512, {}, True),
        (90, 32, {}, False),
        (80, 512, {}, False),
        (90, 512, dict(batch_invariant=True), False),
    ],
)
def test_auto_rounds_many_rows_on_a_card_with_fp8(arch, tokens, settings, rounds):
    recorder = RecordingLauncher(TARGETS[arch])
    run_with(project_case(BLOCK, tokens, 128, (16,), products="auto", **settings)[0], recorder)
    assert ("quantise_rows" in [launch.kernel.spec.name for launch in recorder.launches]) == rounds


MOES = {
    **{name: (kind, kind, {}) for name, kind in KINDS.items()},
    "plain shared experts": (INT4, None, dict(limit=0.5)),
    "plain routed experts": (None, BLOCK, dict(activation="gelu")),
    "4-bit and 8-bit": (MXFP4, BLOCK, dict(dtype=FP16)),
    "no shared experts": (NVFP4, None, dict(shared=0, dtype=FP32)),
    "scanned, several blocks an expert": (
        BLOCK,
        BLOCK,
        dict(tokens=40, experts=16, size=32, width=16, expert_ids=None),
    ),
    "sorted": (INT4, INT4, dict(tokens=135, experts=3, size=64, width=32)),
    "batch-invariant": (BLOCK, BLOCK, dict(batch_invariant=True)),
}


@pytest.mark.parametrize(("kind", "shared_kind", "settings"), MOES.values(), ids=MOES)
def test_moe(runner, kind, shared_kind, settings):
    op, plain = moe_cases(kind, shared_kind, **{k: v for k, v in settings.items() if k != "expert_ids"})
    if "expert_ids" in settings:
        op.expert_ids[:, 0] = 1
    assert_rows_near(runner(op), moe_oracle(plain), op.hidden.dtype)


@pytest.mark.smoke
def test_moe_with_fp8_products(runner):
    op, plain = moe_cases(BLOCK, BLOCK, tokens=140, experts=3, products="fp8")
    out, want = runner(op).cpu().double(), moe_oracle(plain)
    error, references = ((result - want).norm() / want.norm() for result in (out, op.reference()))
    assert 0.02 < error < 1.05 * references < 0.06


@every_kind
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("queries", "dtype"), [(2, BF16), (7, FP16), (20, BF16)])
def test_project_heads(runner, kind, transposed, queries, dtype):
    weight = drawn(kind, 2, 136, 160)
    rows = torch.randn(2, queries, 2, 136 if transposed else 160).to(dtype)
    op = ProjectHeads(
        rows=rows, weight=weight.codes, scales=weight.scales, weight_format=kind.format, transposed=transposed
    )
    want = torch.einsum("bqho,hoi->bqhi" if transposed else "bqhi,hoi->bqho", rows.double(), weight.values)
    assert_rows_near(runner(op).flatten(0, 2), want.flatten(0, 2), dtype)


def with_packed_up_projections(kind, **settings):
    op, _ = attention_case(**dict(latent=160, heads=3, projected=(24, 40), dtype=BF16) | settings, oracle=False)
    keys, values = (drawn(kind, *weight.shape) for weight in (op.key_weight, op.value_weight))
    wide = {name: getattr(op, name).double() for name in ("q", "q_rope")}
    exact = dataclasses.replace(op, key_weight=keys.values, value_weight=values.values, **wide)
    packed = dict(key_weight=keys.codes, value_weight=values.codes, key_scales=keys.scales, value_scales=values.scales)
    return dataclasses.replace(op, **packed, weight_format=kind.format), exact


@pytest.mark.parametrize("kind", [BLOCK, INT4, NVFP4], ids=["fp8_block", "int4", "nvfp4"])
@pytest.mark.parametrize(
    "settings", [dict(form="absorbed"), dict(form="expanded", queries=3), dict(selected=8)], ids=str
)
def test_attention(runner, kind, settings):
    op, exact = with_packed_up_projections(kind, **settings)
    assert_attention(runner(op), exact.reference(), BF16)


def builds(name, arch):
    kind, on_sm_80 = KINDS[name], arch == 80
    with torch.device("cpu"):
        yield project_case(kind, 4, 1024, (64, 32))[0]
        yield moe_cases(kind, None if kind is INT4 else kind, size=1024, width=1024, shared=1024, experts=2)[0]
        if on_sm_80 or kind is BLOCK:
            yield project_case(kind, 256, 1024, (64,), products="auto")[0]


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        pytest.param(name, arch, marks=() if arch == 80 else pytest.mark.slow)
        for name in ("fp8_block", "fp8_channel", "int4", "mxfp4", "nvfp4")
        for arch in TARGETS
    ],
)
@pytest.mark.quick("fp8_channel-80")
def test_builds_within_shared_memory_and_copies_ahead(name, arch):
    compiler = CrossCompiler(TARGETS[arch])
    for op in builds(name, arch):
        run_with(op, compiler)
    products = [binary for binary in compiler.binaries if binary.name.startswith("packed_")]
    assert len(products) >= 3 and all("cp.async.cg" in binary.asm["ptx"] for binary in products)
    assert all(binary.asm["ptx"].count("ld.global.b8") < 32 for binary in products)


@pytest.mark.parametrize(("kind", "form"), [(BLOCK, "absorbed"), (BLOCK, "expanded"), (NVFP4, "absorbed")])
@pytest.mark.quick("kind2")
def test_up_projections_build_for_sm_80(kind, form):
    compiler = CrossCompiler(TARGETS[80])
    run_with(with_packed_up_projections(kind, form=form, latent=32, projected=(16, 16))[0], compiler)
    assert {"packed_heads", "expand_latent"} & {binary.name for binary in compiler.binaries}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(weight_format="int3"), "the weight format is 'int3'; expected fp8_block"),
        (dict(weight_format="int4:1x24"), "has 24 columns; expected a power of two"),
        (dict(weight_format="e4m3:1x32"), "weights holds 32 e4m3 codes a row; expected 64"),
        (dict(weight_format=""), "weights has scales, but no format"),
        (dict(scales=None), "weights has 0 tensors of scales"),
        (dict(scales=[torch.ones(8, 1)]), r"the scales of weights has shape \[8, 1\]; expected \[8, 2\]"),
        (dict(scales=[torch.ones(8, 2).long()]), "the scales of weights has dtype torch.int64"),
        (dict(scales=[torch.ones(8, 2), torch.ones(8, 1)]), "the factor of weights has shape"),
        (dict(products="fp8"), "needs 16-bit rows, and e4m3 weights"),
        (dict(products="fp4"), "valid values: wide, fp8, auto"),
    ],
)
def test_bad_arguments(change, message):
    op = dataclasses.replace(project_case(INT4, 2, 64, (8,))[0], **change)
    with pytest.raises(ValueError, match=message):
        op.overload(**vars(op))


def test_released_arguments_keep_their_places():
    rows = torch.ones(1, 16, dtype=BF16)
    with pytest.raises(ValueError, match="project: kernels is 'none'"):
        latentc.ops.project(rows, [rows], "none")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8_block", "int4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 12, 30, 60, 300])
def test_every_tile_at_real_widths(name, tokens):
    op, wanted = project_case(KINDS[name], tokens, 7168, (1536, 576))
    assert_projected(Runner("triton")(op), wanted, BF16)
    op, plain = moe_cases(KINDS[name], KINDS[name], tokens, experts=8, top_k=4, size=1024, width=512, shared=512)
    assert_rows_near(Runner("triton")(op), moe_oracle(plain), BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [512, 513])
@pytest.mark.parametrize("name", ["fp8_block", "fp8_block, powers of two"])
def test_fp8_products_at_real_widths(name, tokens):
    op, _ = project_case(KINDS[name], tokens, 7168, (1536, 576), products="fp8")
    assert_projected(Runner("triton")(op), [want.double() for want in op.reference()], BF16)

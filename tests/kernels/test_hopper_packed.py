"""The sm_90 schedules for many rows by e4m3 weights: when they are picked, that they build, and that they are right."""

import dataclasses

import pytest
import torch

from benchmarks import packed_weights
from latentc.ir import ProjectHeads
from latentc.kernels.launchers import CrossCompiler
from latentc.kernels.targets import TARGETS
from latentc.lowering import hopper_heads, packed_moe, run_with
from tests.cases import Runner, assert_near
from tests.kernels import test_hopper
from tests.kernels.machine_code import disassemble, overwritten_operands
from tests.kernels.packed_cases import KINDS, drawn, moe_cases
from tests.kernels.test_hopper import is_special, kernels_for
from tests.parallel.moe_cases import moe_oracle

on_hopper = test_hopper.on_hopper
BLOCK, POWERS = KINDS["fp8_block"], KINDS["fp8_block, powers of two"]
LAYERS = {
    "shared": {},
    "fp16, limited, powers of two": dict(kind=POWERS, dtype=torch.float16, limit=0.5, activation="gelu", shared=0),
    "many tiles a program": dict(tokens=3001, experts=40, top_k=6, size=768, width=640),
}
HEADS = {
    "keys": dict(inputs=128, outputs=512, transposed=True),
    "values": dict(inputs=512, outputs=128),
    "fp16, one scale": dict(inputs=256, outputs=384, kind=KINDS["fp8 by tensor"], dtype=torch.float16, transposed=True),
    "more heads than programs": dict(inputs=128, outputs=256, kind=POWERS, heads=150, queries=150),
}


def layer(kind=BLOCK, **settings):
    sizes = dict(tokens=700, experts=5, top_k=3, size=384, width=128, shared=256, products="fp8")
    op, plain = moe_cases(kind, kind, **sizes | settings)
    # One expert gets no row, and some rows get no expert.
    op.expert_ids[op.expert_ids == 1] = -1
    return op, plain


def by_head(inputs, outputs, kind=BLOCK, dtype=torch.bfloat16, heads=24, queries=1101, transposed=False, **settings):
    """The rows are part of wider ones, as a query's are."""
    weight = drawn(kind, heads, *((inputs, outputs) if transposed else (outputs, inputs)))
    rows = torch.randn(2, queries, heads, inputs + 64).to(dtype)[..., :inputs]
    given = dict(weight=weight.codes, scales=weight.scales, weight_format=kind.format, transposed=transposed)
    return ProjectHeads(rows=rows, **given, **settings), weight.values if transposed else weight.values.mT


def assert_as_near_as_the_reference(out, op, plain):
    """Rounding the rows makes nearly all of the error, and a token is small enough to be unlucky in it."""
    want = moe_oracle(plain)
    error, references = ((result.cpu().double() - want).norm(dim=1) for result in (out, op.reference()))
    assert error.norm() < 1.01 * references.norm() and (error <= 2 * references).all()


@pytest.mark.gpu
@pytest.mark.parametrize("case", LAYERS.values(), ids=LAYERS)
def test_the_experts_match_the_oracle(on_hopper, case):
    op, plain = layer(**case)
    assert_as_near_as_the_reference(first := on_hopper(op), op, plain)
    # A missing barrier would show as a result that varies.
    assert all(torch.equal(Runner("triton")(op), first) for _ in range(5))


@pytest.mark.gpu
def test_a_token_of_zeros_or_with_nan_affects_no_other(on_hopper):
    op, _ = layer()
    before = on_hopper(op)
    op.hidden[0], op.hidden[1, 200] = 0, torch.nan
    out = Runner("triton")(op)
    assert not out[0].any() and out[1].isnan().all() and torch.equal(out[2:], before[2:])


@pytest.mark.gpu
def test_a_batch_invariant_token_gets_the_same_bits_alone(on_hopper):
    op, _ = layer(batch_invariant=True)
    last = {name: getattr(op, name)[-1:] for name in ("hidden", "expert_ids", "expert_weights")}
    assert torch.equal(on_hopper(dataclasses.replace(op, **last)), on_hopper(op)[-1:])


@pytest.mark.gpu
@pytest.mark.parametrize("case", HEADS.values(), ids=HEADS)
def test_the_heads_match_the_oracle(on_hopper, case):
    op, matrices = by_head(**case)
    want = torch.einsum("bqhi,hio->bqho", op.rows.cuda().double(), matrices.cuda())
    assert_near(first := on_hopper(op), want, op.rows.dtype)
    # No weight is rounded, so the error is that of the result's own rounding.
    assert (first - want).norm() < 1.01 * (want.to(first.dtype) - want).norm()
    assert all(torch.equal(Runner("triton")(op), first) for _ in range(3))


@pytest.mark.gpu
def test_64_bit_offsets(on_hopper, monkeypatch):
    ops = layer()[0], by_head(**HEADS["values"])[0]
    narrow = [on_hopper(op) for op in ops]
    for module in (packed_moe, hopper_heads):
        monkeypatch.setattr(module, "needs_wide_offsets", lambda _: True)
    assert all(torch.equal(Runner("triton")(op, checks=False), want) for op, want in zip(ops, narrow, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [100, 200])
def test_wide_products_of_tens_of_rows_an_expert(tokens):
    op, plain = layer(tokens=tokens, top_k=2, products="wide")
    assert_near(Runner("triton")(op).cpu(), moe_oracle(plain), op.hidden.dtype)


@pytest.mark.parametrize(("products", "pieces"), [("fp8", 1), ("wide", 2)])
def test_e4m3_products_get_the_scratch_of_16_bit_weights(products, pieces):
    with torch.device("meta"):
        op = dataclasses.replace(packed_weights.layer("fp8_block", 16384), products=products)
    assert kernels_for(op).count("sum_experts") == pieces


@pytest.fixture
def small_heads_suffice(monkeypatch):
    monkeypatch.setattr(hopper_heads, "_FEWEST_ROWS", 2)


BUILDS = {
    "experts": lambda: layer(shared=0)[0],
    "shared experts too": lambda: layer(**LAYERS["fp16, limited, powers of two"] | dict(shared=256))[0],
    **{name: lambda case=case: by_head(**case | dict(heads=2, queries=200))[0] for name, case in HEADS.items()},
}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
@pytest.mark.quick("[experts]", "[values]")
def test_builds_with_products_that_follow_one_another(build, small_heads_suffice):
    op, compiler = build(), CrossCompiler(TARGETS[90])
    run_with(op, compiler)
    products = [binary for binary in compiler.binaries if "packed_" in binary.name]
    assert products and all(binary.name.startswith("hopper_") for binary in products)
    for sass in map(disassemble, products):
        # Short of registers, the assembler would wait after every instruction of a product.
        assert sass.count("GMMA") >= 4 * sass.count("WARPGROUP.DEPBAR") and not overwritten_operands(sass)


def test_what_does_not_suit_them_is_portable(small_heads_suffice):
    values = HEADS["values"] | dict(heads=2, queries=200)
    (heads, _), (experts, _) = by_head(**values), layer()
    assert all(is_special(kernels_for(op)) and not is_special(kernels_for(op, 100)) for op in (heads, experts))
    channels, shifted = dict(kind=KINDS["fp8_channel"]), torch.zeros(5, 128, 385, dtype=torch.uint8)[..., 1:]
    changes = dict(queries=20), dict(inputs=640), dict(outputs=192), dict(batch_invariant=True), channels
    others = [
        *(by_head(**values | change)[0] for change in (*changes, dict(dtype=torch.float32))),
        dataclasses.replace(heads, rows=torch.zeros(1, 400, 2, 513, dtype=torch.bfloat16)[..., 1:]),
        *(layer(**change)[0] for change in (dict(products="wide"), dict(shared=192), dict(tokens=20), channels)),
        dataclasses.replace(experts, up_weight=shifted),
    ]
    assert not [number for number, op in enumerate(others) if is_special(kernels_for(op))]

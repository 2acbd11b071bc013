"""The cache write's formulas also compute an attention's queries and a projection's rows."""

import dataclasses

import pytest
import torch

from latentc.ir import Project
from latentc.ir.formula import evaluate_formula
from latentc.kernels.launchers import CardLauncher, CrossCompiler, InterpretingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import run_with
from latentc.lowering.formulas import apply_formulas
from tests.cases import Runner, assert_near, attention_case

BF16 = torch.bfloat16
SWAP = "out[0:32] = bfloat16(mul(x[32:64], a0[0:32]))\nout[32:64] = bfloat16(neg(x[0:32]))"
NORM = "out[0:320] = bfloat16(mul(mul(x[0:320], rsqrt(sum(mul(x[0:320], x[0:320])))), a0[0:320]))"


def with_formula(kind, name, formula, operand):
    class Launcher(kind):
        def launch(self, spec, grid, arguments, *ahead):
            hooks, more = apply_formulas({name: formula}, arguments, [operand])
            super().launch(dataclasses.replace(spec, hooks=spec.hooks + hooks), grid, arguments | more, *ahead)

    return Launcher


@pytest.fixture(params=["interpret", pytest.param("triton", marks=pytest.mark.gpu)])
def run(request):
    def run(op, name, formula, operand):
        op = Runner(request.param).placed(op)
        kind, given = (CardLauncher, [op.device]) if request.param == "triton" else (InterpretingLauncher, [])
        return run_with(op, with_formula(kind, name, formula, operand.to(op.device))(*given))[0].cpu()

    return run


def decode(heads):
    return attention_case(lengths=(70, 9), latent=256, rope=64, heads=heads, page_size=64, dtype=BF16, oracle=False)[0]


@pytest.mark.parametrize("heads", [16, 64])
def test_queries(heads, run):
    op, factors = decode(heads), torch.randn(2, 1, 32)
    rotated = evaluate_formula(SWAP, {"x": op.q_rope, "a0": factors[:, :, None]}).to(BF16)
    want = dataclasses.replace(op, q=op.q.double(), q_rope=rotated.double()).reference()[0]
    assert_near(run(op, "q_rope", SWAP, factors), want, BF16)


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_a_projections_rows(tokens, runner):
    rows, weight, factors = torch.randn(tokens, 320).to(BF16), torch.randn(40, 320).to(BF16), torch.rand(1, 320)
    want = evaluate_formula(NORM, {"x": rows, "a0": factors}).double() @ weight.double().T
    assert_near(
        runner(Project(rows=rows, weights=[weight], rows_formula=NORM, operands=[factors]))[0].cpu(), want, BF16
    )


def test_a_projections_formula_must_fit_its_rows():
    op = Project(rows=torch.ones(1, 320, dtype=BF16), weights=[torch.ones(4, 320, dtype=BF16)], rows_formula=NORM)
    with pytest.raises(ValueError, match=r"reads a0\[0:320\], which is not among"):
        op.validate()


@pytest.mark.slow
@pytest.mark.parametrize("heads", [16, 64])
def test_the_hopper_kernels_build_with_a_formula(heads):
    compiler = with_formula(CrossCompiler, "q_rope", SWAP, torch.randn(2, 1, 32))(TARGETS[90])
    run_with(decode(heads), compiler)
    assert compiler.launches[0].kernel.spec.gluon and "q_rope_formula" in compiler.launches[0].kernel.entry

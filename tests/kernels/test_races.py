"""On Hopper, no kernel writes a register that a product under way is reading."""

import pytest
import torch

from latentc.ir import ProjectHeads
from latentc.kernels import triton_internals
from latentc.kernels.launchers import CrossCompiler
from latentc.kernels.targets import TARGETS
from latentc.lowering import hopper, run_with
from tests.kernels.machine_code import disassemble, overwritten_operands
from tests.kernels.packed_cases import KINDS, drawn, moe_cases, project_case
from tests.kernels.test_cross_compile import EVERY_ARCH, PREFILL, SMALLEST_ARCH, attention

SIZES = dict(size=512, width=512, shared=512)


def projection(name, tokens, **settings):
    return lambda: project_case(KINDS[name], tokens, 512, (128,), **settings)[0]


def experts(name, tokens):
    return lambda: moe_cases(KINDS[name], None, tokens, **SIZES)[0]


def heads(name, transposed):
    def build():
        weight = drawn(KINDS[name], 2, 512, 512)
        rows = torch.zeros(1, 64, 2, 512, dtype=torch.bfloat16)
        given = dict(weight=weight.codes, scales=weight.scales, weight_format=KINDS[name].format)
        return ProjectHeads(rows=rows, transposed=transposed, **given)

    return build


CASES = {
    **{f"{name}, {tokens} rows": projection(name, tokens) for name in KINDS for tokens in (30, 300)},
    **{f"{name} experts": experts(name, 300) for name in ("fp8_block", "int4")},
    **{f"{name} heads{', turned' * turned}": heads(name, turned) for name in KINDS for turned in (False, True)},
    "8-bit products": projection("fp8_block", 300, products="fp8"),
    "prefill from 8-bit rows": attention(**PREFILL, fp8=True),
    **{name: case for name, case in (EVERY_ARCH | SMALLEST_ARCH).items() if not name.startswith(("write", "slots"))},
}


def races(op):
    compiler = CrossCompiler(TARGETS[90])
    run_with(op, compiler)
    assert compiler.binaries
    return {binary.name for binary in compiler.binaries if overwritten_operands(disassemble(binary))}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("schedules", ["tuned", "portable"])
def test_no_operand_is_overwritten(case, schedules, monkeypatch):
    if schedules == "portable":
        monkeypatch.setattr(hopper, "choices", lambda *_, **__: ())
    assert not races(case())


@pytest.mark.smoke
def test_widened_weights_wait_for_the_product_only_where_triton_does_not(monkeypatch):
    op, needed = CASES["int4, 30 rows"](), triton_internals.OVERWRITES_OPERANDS
    assert not races(op)
    monkeypatch.setattr(triton_internals, "OVERWRITES_OPERANDS", False)
    assert races(op) == ({"packed_project"} if needed else set())

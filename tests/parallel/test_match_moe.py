"""The pass that finds experts, on one device."""

import pytest
import torch
from torch.nn import functional

import latentc
from latentc.ir import Moe
from latentc.ir.op import EXECUTORS
from latentc.testing import Rewritten, check_rewrite
from tests import families
from tests.cases import assert_near
from tests.parallel.moe_cases import moe_case


def routed_block(family="deepseek_v3", **settings):
    return families.build(family, "eager", **settings).model.layers[1].mlp


def leftovers(rewritten):
    targets = {str(node.target) for node in rewritten.graphs[-1].nodes if node.op == "call_function"}
    return [t for t in targets if any(name in t for name in ("grouped", "bmm", "sort", "silu", "index", "histc"))]


@pytest.mark.models
@pytest.mark.parametrize(
    ("family", "form", "shape", "dynamic"),
    [
        ("deepseek_v2", "grouped_mm", (1, 1), False),
        ("deepseek_v2", "batched_mm", (1, 1), False),
        ("deepseek_v3", "grouped_mm", (2, 7), True),
        ("deepseek_v3", "batched_mm", (2, 7), True),
        ("glm4_moe_lite", "grouped_mm", (3, 1), False),
        ("mistral4", "batched_mm", (1, 5), False),
        ("hy_v4", "grouped_mm", (2, 7), False),
    ],
)
def test_a_stock_block_becomes_one_op(family, form, shape, dynamic):
    block = routed_block(family, experts=form, **({"swiglu_limit": 0.7} if family == "hy_v4" else {}))
    rewritten = check_rewrite(block, torch.randn(*shape, 96), dynamic=dynamic)
    assert rewritten.ops == {"moe": 1} and not rewritten.declined and not leftovers(rewritten)
    (call,) = rewritten.calls(Moe)
    assert call["shared_down_weight"] is not None
    assert call["limit"] == (0.7 if family == "hy_v4" else None)
    if dynamic:
        hidden = torch.randn(3, 11, 96)
        torch.testing.assert_close(rewritten(hidden), block(hidden), atol=1e-4, rtol=1e-4)
        assert len(rewritten.graphs) == 1


@pytest.mark.models
@pytest.mark.parametrize(("form", "top_k"), [("grouped_mm", 2), ("batched_mm", 2), ("grouped_mm", 1)])
@pytest.mark.parametrize("tokens", [1, 9])
def test_bf16(form, top_k, tokens):
    block = routed_block("deepseek_v2", experts=form, dtype=torch.bfloat16, num_experts_per_tok=top_k)
    hidden, rewritten = torch.randn(1, tokens, 96).bfloat16(), Rewritten(block)
    assert_near(rewritten(hidden), block(hidden).double(), torch.bfloat16)
    assert rewritten.ops == {"moe": 1} and not rewritten.declined and not leftovers(rewritten)


@pytest.mark.models
def test_the_python_loop_gets_a_note_that_names_the_setting():
    block = routed_block(experts="eager")
    rewritten = check_rewrite(block, torch.randn(1, 2, 96))
    (report,) = [report for report in rewritten.reports if report.notes]
    assert 'experts_implementation="grouped_mm"' in str(report) and "modeling_deepseek_v3.py" in str(report)


def by_einsum(x, ids, weights, fused, down, shared, change=lambda name, tensor: tensor):
    """Gate and up are interleaved, and every matrix is stored transposed."""
    pairs = ids.flatten()
    both = torch.einsum("ph,phw->pw", change("input", x.repeat_interleave(2, 0)), fused[pairs])
    inner = change("up", both[:, 1::2]) * functional.gelu(both[:, ::2], approximate="tanh")
    rows = change("rows", (inner[:, None] @ down[change("ids", pairs)])[:, 0])
    other = change("shared input", x)
    dense = (functional.gelu(other @ shared[0], approximate="tanh") * (other @ shared[1])) @ shared[2].T
    return dense + (weights[..., None] * rows.view(-1, 2, 48)).sum(1)


def einsum_inputs():
    ids = torch.tensor([[0, 3], [-1, 2], [1, 1]])
    matrices = (torch.randn(shape) / 5 for shape in [(4, 48, 40), (4, 20, 48), (3, 48, 24)])
    return torch.randn(3, 48), ids, torch.rand(3, 2), *matrices


def test_another_spelling_and_layout():
    rewritten = check_rewrite(by_einsum, *einsum_inputs())
    (call,) = rewritten.calls(Moe)
    assert call["activation"] == "gelu_tanh" and call["shared_gate_weight"] is not None
    assert rewritten.largest_temporary() == 3 * 48 * 4


@pytest.mark.parametrize(
    ("where", "change", "reason"),
    [
        ("up", lambda up: up + 1, "biases"),
        ("up", lambda up: up.clamp(-1, 1), "clamps"),
        ("ids", lambda ids: ids.flip(0), "different experts"),
        ("input", lambda rows: rows.flip(0), "different inputs"),
        ("rows", lambda rows: rows.masked_fill(rows > 0, 0), "masks rows"),
    ],
)
def test_near_misses_are_declined(where, change, reason):
    def model(*inputs):
        return by_einsum(*inputs, change=lambda name, tensor: change(tensor) if name == where else tensor)

    rewritten = check_rewrite(model, *einsum_inputs())
    assert not rewritten.ops
    assert [declined.what for declined in rewritten.declined] == ["experts"] and reason in rewritten.declined[0].reason


def test_an_mlp_of_other_tokens_stays_outside():
    def model(*inputs):
        return by_einsum(*inputs, change=lambda name, tensor: tensor.flip(0) if name == "shared input" else tensor)

    (call,) = check_rewrite(model, *einsum_inputs()).calls(Moe)
    assert "shared_gate_weight" not in call


@pytest.mark.parametrize("fault", [None, "offsets", "unsort", "tokens"])
def test_the_sort_of_the_grouped_form_is_checked(fault):
    def model(x, ids, weights, gate, up, down):
        order = ids.flatten().argsort()
        counted = ids.clamp(max=3) if fault == "offsets" else ids
        offsets = torch.histc(counted.flatten().float(), 8, 0, 7).cumsum(0).int()
        rows = x[order % 5 if fault == "tokens" else order // 2]
        gates, ups = (functional.grouped_mm(rows, matrix.mT, offs=offsets) for matrix in (gate, up))
        rows = functional.grouped_mm(functional.silu(gates) * ups, down.mT, offs=offsets)
        return (rows[order if fault == "unsort" else order.argsort()].view(5, 2, 48) * weights[..., None]).sum(1)

    op = moe_case(dtype=torch.bfloat16, shared=0)
    inputs = [tensor.bfloat16() if tensor.is_floating_point() else tensor for tensor in op.tensors().values()]
    rewritten = Rewritten(model)
    assert_near(rewritten(*inputs), model(*inputs).double(), torch.bfloat16)
    assert (rewritten.ops["moe"], len(rewritten.declined)) == ((0, 1) if fault else (1, 0))


@pytest.mark.models
@pytest.mark.once
def test_under_inductor_the_op_reads_the_models_own_weights(monkeypatch):
    block, seen, execute = routed_block("deepseek_v2", experts="grouped_mm"), [], EXECUTORS[Moe].execute
    monkeypatch.setattr(EXECUTORS[Moe], "execute", lambda op: seen.append(op) or execute(op))
    hidden = torch.randn(2, 3, 96)
    with latentc.record() as reports:
        out = torch.compile(block, backend="latentc", options={"kernels": "interpret"})(hidden)
    torch.testing.assert_close(out, block(hidden), atol=1e-4, rtol=1e-4)
    assert reports[0].ops == {"moe": 1}
    assert seen[-1].up_weight.data_ptr() == block.experts.gate_up_proj[0, 32].data_ptr()
    assert seen[-1].down_weight.data_ptr() == block.experts.down_proj.data_ptr()

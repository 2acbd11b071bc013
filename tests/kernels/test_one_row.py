"""The projections and experts of a single token, and the branch of a captured step that prefetches their weights."""

import dataclasses

import pytest
import torch

import latentc
from latentc.ir import MlaAttention, Project
from latentc.kernels.launchers import CrossCompiler, RecordingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import idle_memory, run_with
from latentc.runtime.capture import record
from tests.cases import NAN, assert_near
from tests.kernels.machine_code import disassemble
from tests.parallel.moe_cases import moe_case, moe_oracle

BF16 = torch.bfloat16
V2_LITE = dict(experts=64, top_k=6, size=2048, width=1408, shared=2816)
EXPERTS = {
    "plain": dict(),
    "no shared experts": dict(shared=0, top_k=1, dtype=torch.float16),
    "several steps": dict(size=16, width=272, shared=1040, top_k=5),
    "limit": dict(limit=0.5, activation="gelu", top_k=3),
}


def experts(**settings):
    return moe_case(**dict(tokens=1, width=32, dtype=BF16) | settings)


def projection(width, *outputs, rows=1):
    return Project(rows=torch.randn(rows, width).to(BF16), weights=[torch.randn(n, width).to(BF16) for n in outputs])


def kernels_of(op):
    run_with(op, recorder := RecordingLauncher(TARGETS[90]))
    return [launch.kernel.spec.name for launch in recorder.launches]


@pytest.mark.parametrize("case", EXPERTS.values(), ids=EXPERTS)
def test_experts_equal_the_oracle(runner, case):
    op = experts(**case)
    assert kernels_of(op) == ["row_experts_up", "row_experts_down"]
    assert_near(runner(op).cpu(), moe_oracle(op), op.hidden.dtype)


def test_unknown_ids_select_nothing_and_repeated_ones_count_each_time(runner):
    ids, weights = torch.tensor([[3, -1, 3, 2**32 + 1, 8]]), torch.tensor([[0.5, NAN, 0.25, NAN, NAN]])
    op = experts(expert_ids=ids, expert_weights=weights)
    assert_near(runner(op).cpu(), moe_oracle(op), BF16)


def test_other_calls_keep_the_tiled_kernels():
    op = experts()
    transposed = dataclasses.replace(op, down_weight=op.down_weight.mT.contiguous().mT)
    for other in (transposed, experts(width=24), experts(tokens=2), experts(batch_invariant=True)):
        assert "experts_down" in kernels_of(other)


@pytest.mark.parametrize("sizes", [(2048, 9), (2100, 5, 0, 17), (7, 3)])
def test_projections_equal_the_oracle(runner, sizes):
    op = projection(*sizes)
    assert kernels_of(op) == ["project_row"]
    for weight, out in zip(op.weights, runner(op), strict=True):
        assert_near(out.cpu(), op.rows.double() @ weight.double().T, BF16)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.quick("90")
def test_weights_are_read_16_bytes_at_a_time_and_nothing_spills(arch):
    with torch.device("meta"):
        formula = "out[0:2048] = mul(x[0:2048], sum(a0[0:2048]))"
        normed = dataclasses.replace(projection(2048, 8), rows_formula=formula, operands=[torch.empty(1, 2048)])
        ops = experts(**V2_LITE), projection(10944, 2048), normed
    compiler = CrossCompiler(TARGETS[arch])
    for op in ops:
        run_with(op, compiler)
    for binary in compiler.binaries:
        loads = [line for line in binary.asm["ptx"].splitlines() if "ld.global" in line and "evict_first" in line]
        assert loads and all(".v4.b32" in line for line in loads) and "STL" not in disassemble(binary)


def layer_after_its_write(keys, tokens=1):
    with torch.device("meta"):
        q, cache = torch.empty(tokens, 1, 16, 512, dtype=BF16), torch.empty(tokens, keys, 512, dtype=BF16)
        attention = MlaAttention(q=q, q_rope=None, latent_cache=cache, rope_cache=None, scale=1.0)
        later = projection(2048, 2048, rows=tokens), experts(**V2_LITE, tokens=tokens), projection(2048, 3072)
    return attention, *later


@pytest.mark.parametrize(
    ("keys", "tokens", "mebibytes"), [(1024, 1, [8, 10, 10]), (12288, 1, [6]), (32768, 1, []), (64, 2, [])]
)
def test_the_attention_takes_its_share_of_the_room(keys, tokens, mebibytes):
    assert [run.nbytes / 2**20 for run in idle_memory.runs_for(layer_after_its_write(keys, tokens))] == mebibytes


def test_the_branch_builds():
    idle_memory.prefetch_paced(idle_memory.runs_for(layer_after_its_write(64)), compiler := CrossCompiler(TARGETS[90]))
    assert compiler.binaries[0].asm["ptx"].count("cp.async.bulk.prefetch") == 3


@pytest.mark.gpu
def test_a_captured_layer_repeats_the_uncaptured_one():
    with torch.device("cuda"):
        moe, (weight,) = experts(**V2_LITE | dict(experts=8)), projection(2048, 2048).weights
        cache, slot, want = torch.zeros(1, 64, 2048, dtype=BF16), torch.tensor([3]), moe_oracle(moe)

    def layer():
        latentc.ops.kv_update(cache, None, moe.hidden, None, slot)
        (rows,) = latentc.ops.project(cache[0, 3:4], [weight])
        return rows, moe.overload(**vars(moe))

    first = layer()
    assert_near(first[1], want, BF16)
    graph, results = record(lambda: [layer() for _ in range(3)], cache.device, None)
    for _ in range(10):
        graph.replay()
        assert all(torch.equal(*pair) for result in results for pair in zip(first, result, strict=True))

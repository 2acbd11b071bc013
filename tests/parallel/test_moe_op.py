"""The `moe` op on one device."""

import dataclasses

import pytest
import torch

from latentc.kernels.launchers import CrossCompiler, RecordingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import moe, operands, run_with
from tests.cases import NAN, assert_near
from tests.parallel.moe_cases import moe_case, moe_oracle

BF16 = torch.bfloat16
CASES = {
    "one token": dict(tokens=1),
    "fewer pairs than experts": dict(tokens=3, dtype=BF16),
    "scanned, several blocks an expert": dict(tokens=40, experts=3, dtype=torch.float16),
    "sorted, short runs": dict(tokens=135, experts=5, dtype=BF16),
    "sorted, long runs": dict(tokens=150, experts=3, shared=0, dtype=BF16),
    "sorted, fp32": dict(tokens=130, experts=3),
    "odd widths": dict(size=150, width=37, shared=50, top_k=3),
    "limit": dict(limit=0.5),
    "gelu": dict(activation="gelu", tokens=2),
    "gelu_tanh": dict(activation="gelu_tanh", tokens=2),
    "relu, one expert": dict(activation="relu", experts=1, top_k=1),
}


def on_meta(tokens, experts=64, top_k=6, size=2048, width=1408, shared=2816, dtype=BF16):
    with torch.device("meta"):
        return moe_case(tokens, experts, top_k, size, width, shared, dtype)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_equals_the_oracle(runner, case):
    op = moe_case(**case)
    assert_near(runner(op).cpu(), moe_oracle(op), op.hidden.dtype)


@pytest.mark.parametrize("tokens", [2, 20, 140])
def test_unknown_ids_select_nothing_and_repeated_ones_count_each_time(runner, tokens):
    ids = torch.randint(-2, 7, (tokens, 2))
    ids[0], ids[1] = 3, torch.tensor([-1, 2**32 + 1])
    weights = torch.rand(tokens, 2).where((ids >= 0) & (ids < 5), NAN)
    op = moe_case(tokens, experts=5, shared=0, expert_ids=ids, expert_weights=weights)
    out = runner(op).cpu()
    assert_near(out, moe_oracle(op), torch.float32)
    assert not out[1].any()


def test_any_strides(runner):
    op = moe_case()
    transposed = {name: tensor.mT.contiguous().mT for name, tensor in op.tensors().items()}
    assert_near(runner(dataclasses.replace(op, **transposed)).cpu(), moe_oracle(op), torch.float32)


def test_no_tokens(runner):
    assert runner(moe_case(0)).shape == (0, 48)


def test_a_long_batch_is_cut_to_the_scratch_budget(runner, monkeypatch):
    monkeypatch.setattr(operands, "SCRATCH_BYTES", 3000)
    monkeypatch.setattr(moe, "_GATE_BYTES_PER_SCRATCH_BYTE", 1 << 30)
    op = moe_case(7)
    assert_near(runner(op).cpu(), moe_oracle(op), torch.float32)


@pytest.mark.parametrize(("experts", "pieces"), [(16, 6), (256, 1)])
def test_large_experts_are_read_fewer_times(experts, pieces):
    recorder = RecordingLauncher(TARGETS[90])
    run_with(on_meta(16384, experts, top_k=8, size=7168, width=2048, shared=2048), recorder)
    assert len(recorder.launches) == 4 * pieces


@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (32, 3), (4096, 4)])
def test_launch_count(tokens, launches):
    recorder = RecordingLauncher(TARGETS[90])
    run_with(on_meta(tokens), recorder)
    assert len(recorder.launches) == launches


@pytest.mark.parametrize(("tokens", "arch"), [(2, 80), (32, 100), (256, 90), (4096, 120)])
def test_builds_within_shared_memory(tokens, arch):
    compiler = CrossCompiler(TARGETS[arch])
    run_with(on_meta(tokens), compiler)
    assert len(compiler.binaries) >= 3
    assert all(binary.metadata.shared <= TARGETS[arch].shared_bytes for binary in compiler.binaries)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(expert_ids=torch.zeros(4, 2).long()), r"expert_ids has shape \[4, 2\]"),
        (dict(down_weight=torch.zeros(8, 24, 48)), "down_weight has shape"),
        (dict(up_weight=torch.zeros(8, 24, 48).double()), "up_weight has dtype"),
        (dict(shared_up_weight=None), "must be given together"),
        (dict(activation="swish"), "valid values: silu"),
        (dict(limit=-1.0), "must be positive"),
        (dict(split_tokens=True), "need a group"),
        (dict(group="absent"), "no process group is named 'absent'"),
    ],
)
def test_bad_arguments(change, message):
    op = dataclasses.replace(moe_case(), **change)
    with pytest.raises(ValueError, match=message):
        op.overload(**vars(op))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 300, 1500])
def test_on_a_card_it_repeats_exactly_copies_no_weight_and_can_be_captured(tokens):
    op = moe_case(tokens, experts=16, top_k=6, size=1024, width=1408, shared=2816, dtype=BF16)
    with torch.device("cuda"):
        op = dataclasses.replace(op, **{name: tensor.cuda() for name, tensor in op.tensors().items()})
        want = moe_oracle(op)
    first = op.overload(**vars(op))
    assert_near(first, want, BF16)
    torch.cuda.reset_peak_memory_stats()
    before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op.overload(**vars(op))
    assert tokens > 32 or torch.cuda.max_memory_allocated() - before < op.down_weight[0].nbytes
    for _ in range(10):
        graph.replay()
        assert torch.equal(out, first)

"""A plan repeats its call for other tensors with the same signature, and refuses what the signature cannot tell."""

import dataclasses
import gc

import pytest
import torch
from torch.utils._pytree import tree_leaves

from latentc.ir import CacheSlots, KvUpdate
from latentc.ir.op import EXECUTORS
from latentc.kernels.launchers import CardLauncher, InterpretingLauncher, RecordingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import dispatch, operands, run_with
from latentc.lowering.launch_plans import UNSUITED, run_and_plan, signature
from tests.cases import Runner, attention_case, indexer_case
from tests.kernels.packed_cases import KINDS, project_case
from tests.parallel.moe_cases import moe_case

SHORT = dict(lengths=(37, 5), heads=2)


def write():
    cache, rows = torch.randn(2, 8, 24), torch.randn(3, 24)
    return KvUpdate(
        latent_cache=cache[..., :16], rope_cache=cache[..., 16:], latent=rows[:, :16], rope=rows[:, 16:],
        slot_mapping=torch.randperm(16)[:3],
    )  # fmt: skip


CASES = {
    "write to one buffer": write,
    "slots": lambda: CacheSlots(positions=torch.randint(4, (2, 2)), offsets=list(torch.randint(4, (2,))), capacity=9),
    "split decode, 8-bit": lambda: attention_case(lengths=(700,), fp8=True)[0],
    "absorbed": lambda: attention_case(**SHORT, projected=(16, 16), form="absorbed", one_buffer=True)[0],
    "expanded, ragged": lambda: attention_case(**SHORT, queries=[3, 2], projected=(16, 16), form="expanded")[0],
    "sparse": lambda: attention_case(**SHORT, selected=8, mask="additive")[0],
    "sparse, with the maximum": lambda: dataclasses.replace(attention_case(**SHORT, selected=8)[0], with_maximum=True),
    "indexer": lambda: indexer_case(lengths=(37, 5), fp8=True, fp8_query=True)[0],
    "experts": lambda: moe_case(tokens=2, experts=4),
    "packed projection": lambda: project_case(KINDS["int4"], 2, 64, [32, 16])[0],
}


@pytest.fixture(params=["interpret", pytest.param("triton", marks=pytest.mark.gpu)])
def place(request):
    return Runner(request.param).placed


def arguments_of(op):
    return [getattr(op, name) for name in op.parameters]


def launcher_for(op):
    return CardLauncher(op.device) if op.device.type == "cuda" else InterpretingLauncher()


def plan_for(op):
    return run_and_plan(type(op), arguments_of(op), run_with, launcher_for(op))[1]


def drawn(case, seed):
    torch.manual_seed(seed)
    return CASES[case]()


@pytest.mark.parametrize("case", CASES)
def test_a_plan_gives_the_lowerings_bits_for_other_tensors(case, place):
    first, planned, direct = (place(drawn(case, seed)) for seed in (0, 1, 1))
    assert signature(arguments_of(first)) == signature(arguments_of(planned))
    got = plan_for(first)(*arguments_of(planned)), [getattr(planned, name) for name in planned.mutates]
    want = run_with(direct, launcher_for(direct)), [getattr(direct, name) for name in direct.mutates]
    assert any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(want))
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def test_a_plan_keeps_no_tensor_alive(place):
    op = place(drawn("absorbed", 0))
    memory = torch.multiprocessing.reductions.StorageWeakRef(op.cache.untyped_storage())
    plan = plan_for(op)
    del op
    gc.collect()  # the interpreter leaves cycles
    assert memory.expired() and plan


def test_rows_that_lie_in_the_cache_are_left_to_the_lowering(place):
    op = place(write())
    inside = dataclasses.replace(op, latent=op.latent_cache[1, :3])
    assert signature(arguments_of(inside)) == signature(arguments_of(op))
    plan, before = plan_for(op), op.latent_cache.clone()
    assert plan(*arguments_of(inside)) is UNSUITED and torch.equal(op.latent_cache, before)


def test_a_change_of_tf32_is_left_to_the_lowering(place):
    op = place(drawn("experts", 0))
    plan = plan_for(op)
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    try:
        matmul.fp32_precision = "tf32"
        assert plan(*arguments_of(op)) is UNSUITED
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize(
    "change", [torch.t, torch.Tensor.half, lambda t: t.new_empty(17)[1:].view(4, 4), lambda t: t[:3]]
)
def test_what_a_kernel_is_specialised_on_changes_the_signature(change):
    tensor = torch.empty(4, 4)
    assert signature([[tensor]]) == signature([[tensor.clone()]]) != signature([[change(tensor)]])


def test_tiles_are_described_at_each_calls_own_cache():
    class Watcher(RecordingLauncher):
        def run(self, kernel, grid, arguments):
            return lambda *values: self.launches.extend(value for value in values if hasattr(value, "block_shape"))

    sizes = dict(latent=512, rope=64, page_size=64, dtype=torch.bfloat16, one_buffer=True, oracle=False)
    (first, _), (second, _), launcher = attention_case(**sizes), attention_case(**sizes), Watcher(TARGETS[90])
    run_and_plan(type(first), arguments_of(first), run_with, launcher)[1](*arguments_of(second))
    assert [tiles.base.data_ptr() for tiles in launcher.launches] == [
        second.cache.data_ptr(),
        second.rope_cache.data_ptr(),
    ]


def test_repeated_calls_are_planned_and_bad_ones_are_still_refused(place, monkeypatch):
    op, lowered = dataclasses.replace(place(write()), kernels="triton"), []
    monkeypatch.setattr(dispatch, "_obstacle", lambda op: None)
    monkeypatch.setattr(dispatch, "_card_launcher", lambda device: launcher_for(op))
    monkeypatch.setitem(
        dispatch.LOWERINGS, KvUpdate, lambda *a, lower=dispatch.LOWERINGS[KvUpdate]: lowered.append(lower(*a))
    )
    for _ in range(20):
        op.overload(**vars(op))
        with pytest.raises(ValueError, match="rope"):
            op.overload(**vars(op) | {"rope": op.rope[:2]})
    assert len(lowered) == dispatch.CALLS_BEFORE_PLANNING + 1
    assert sum(map(callable, EXECUTORS[KvUpdate].plans.values())) == 1


@pytest.mark.gpu
def test_a_plan_frees_each_pieces_scratch(monkeypatch):
    monkeypatch.setattr(operands, "SCRATCH_BYTES", 1 << 20)
    op = Runner("triton").placed(indexer_case(lengths=(4000,), queries=1024)[0])
    plan, resident = plan_for(op), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    plan(*arguments_of(op))
    assert torch.cuda.max_memory_allocated() - resident < 1.5 * operands.SCRATCH_BYTES

"""Collectives inside CUDA graphs. Without a card, the ranks pretend that a capture is under way."""

import contextlib
import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import latentc
from latentc.ir import Moe
from latentc.lowering.distributed.collectives import Ranks
from latentc.lowering.distributed.experts import run_across_ranks
from latentc.runtime import Replay
from latentc.runtime.capture import record
from latentc.runtime.parallel import ShardedCache, measure_traffic
from tests.cases import assert_near
from tests.parallel.moe_cases import PER_TOKEN, moe_case, moe_oracle, share_of
from tests.parallel.world import on_default_mesh, on_ranks
from tests.runtime.helpers import model_of, replay_step, run_step, tokens


@contextlib.contextmanager
def capturing(backends="cuda:nccl"):
    """As in a real capture, the host can read no value."""
    with contextlib.ExitStack() as stack:
        for name in ("is_initialized", "is_current_stream_capturing"):
            stack.enter_context(mock.patch.object(torch.cuda, name, return_value=True))
        stack.enter_context(mock.patch.object(dist, "get_backend_config", return_value=backends))
        for name in ("tolist", "item", "nonzero", "__int__", "__bool__"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, side_effect=AssertionError(f"{name} waits")))
        yield


def captured(op):
    """The op's exchange, around experts that need no host."""
    with capturing():
        return run_across_ranks(Moe(**op), lambda local: moe_oracle(local).float())


@on_ranks(2, 4)
def test_a_captured_all_to_all_reads_nothing_on_the_host(mesh):
    for count, shared_partial in itertools.product([1, 7], [False, True]):
        op = moe_case(count)
        with measure_traffic() as sent:
            out = captured(share_of(op, mesh, shared_partial=shared_partial, method="all_to_all"))
        assert_near(out, moe_oracle(op), torch.float32)
        assert sent["all_to_all"]


@on_ranks(2)
def test_a_capture_of_split_tokens_needs_their_bound(mesh):
    op, counts, rank = moe_case(5), [5, 0], mesh.get_local_rank()
    mine = {name: getattr(op, name).split(counts)[rank] for name in PER_TOKEN}
    for method in ("all_gather", "all_to_all"):
        arguments = share_of(op, mesh, split_tokens=True, method=method, **mine)
        with pytest.raises(RuntimeError, match="give padded_tokens"):
            captured(arguments)
        assert_near(captured(arguments | {"padded_tokens": 6}), moe_oracle(op).split(counts)[rank], torch.float32)


@on_ranks(2)
def test_the_backend_for_cuda_decides_whether_a_capture_is_refused(mesh):
    ranks, one = Ranks(mesh.get_group()), torch.ones(1)
    with capturing("cpu:gloo,cuda:nccl"):
        ranks.sum_(one)
    with capturing("cpu:gloo,cuda:gloo"), pytest.raises(RuntimeError, match="NCCL's collectives only"):
        ranks.sum_(one)
    assert one == 2


@pytest.mark.skipif(torch.accelerator.current_accelerator() is not None, reason="torch would pick the card's backend")
@on_default_mesh("cpu")
def test_a_mesh_without_a_named_backend_knows_the_devices_that_it_reaches(mesh):
    ranks, config = Ranks(mesh.get_group()), model_of("deepseek_v3").config
    assert (ranks.backend("cpu"), ranks.backend("cuda")) == ("gloo", "")
    ShardedCache(config, 64, mesh=mesh, device="cpu")
    with pytest.raises(ValueError, match=r"on meta, which the mesh \(cpu:gloo\) cannot reach"):
        ShardedCache(config, 64, mesh=mesh, device="meta")


# One rank skips the all-reduce. Its all-gather and all-to-all do go through NCCL, and only they fill their results,
# so a replay on new inputs is right only if the graph holds them.


def check_replays(call, arguments, layer):
    for _ in range(3):
        routing = {name: getattr(moe_case(len(layer.hidden)), name) for name in PER_TOKEN}
        for name, tensor in routing.items():
            arguments[name].copy_(tensor)
        with measure_traffic() as sent:
            assert_near(call().cpu(), moe_oracle(dataclasses.replace(layer, **routing)), torch.float32)
        assert not sent


@pytest.mark.parametrize(
    ("method", "split_tokens"), [("all_gather", True), ("all_to_all", True), ("all_to_all", False)]
)
@on_default_mesh("cuda")
def test_nccl_captures_and_replays_the_experts(mesh, method, split_tokens):
    layer = moe_case(7)
    arguments = share_of(layer, mesh, method=method, split_tokens=split_tokens, padded_tokens=8 * split_tokens)
    assert_near(Moe.overload(**arguments).cpu(), moe_oracle(layer), torch.float32)
    with measure_traffic() as sent:
        graph, out = record(lambda: Moe.overload(**arguments), torch.device("cuda", 0), None)
    assert method in sent
    check_replays(lambda: graph.replay() or out, arguments, layer)


@on_default_mesh("cuda")
def test_nccl_runs_an_all_to_all_under_reduce_overhead(mesh):
    layer = moe_case(7)
    arguments = share_of(layer, mesh, method="all_to_all")
    compiled = torch.compile(lambda given: latentc.ops.moe(**given), backend="latentc", mode="reduce-overhead")
    # Inductor's first call warms up, and its second captures.
    for _ in range(2):
        with measure_traffic() as sent:
            compiled(arguments)
        assert "all_to_all" in sent
    check_replays(lambda: compiled(arguments), arguments, layer)


@on_default_mesh("cuda")
def test_nccl_replays_steps_of_a_sharded_cache(mesh):
    model, histories = model_of("deepseek_v3", device="cuda", num_hidden_layers=1), {}
    with pytest.raises(ValueError, match=r"on cpu, which the mesh \(cuda:nccl\) cannot reach"):
        ShardedCache(model.config, 64, mesh=mesh, device="cpu")
    cache = ShardedCache(model, 256, 64, mesh=mesh, page_size=16)
    with measure_traffic() as sent:
        replay = Replay(cache, lambda step, ids: model(ids, **step.inputs()).logits, [(2, 1)])
    assert "all_gather" in sent
    for name in "ab":
        cache.add(name)
    run_step(model, model, cache, histories, {"a": tokens(20, 0), "b": tokens(3, 1)})
    with measure_traffic() as sent:
        for turn in range(3):
            replay_step(replay, model, histories, {"a": tokens(1, turn), "b": tokens(1, 9 + turn)})
    assert not sent

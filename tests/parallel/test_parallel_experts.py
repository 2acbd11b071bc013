"""The `moe` op across ranks, its policy, and the proof that its choice of method cannot freeze."""

import contextlib
import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import latentc
from latentc.ir import Moe
from latentc.ir.verifier import VerificationError
from latentc.lowering.distributed.policy import Workload
from latentc.runtime import parallel
from latentc.runtime.parallel import Policy, group_name, measure_traffic, method_for, set_policy, shard_experts
from latentc.testing import Rewritten
from tests.cases import assert_near
from tests.parallel.moe_cases import PER_TOKEN, moe_case, moe_oracle, share_of
from tests.parallel.world import on_ranks

METHODS = ("all_gather", "all_to_all")


@contextlib.contextmanager
def all_to_all_from(mesh, tokens):
    set_policy(mesh, Policy(all_to_all_from=tokens))
    yield
    set_policy(mesh, Policy())


def assert_same_on_all_ranks(tensor):
    tensors = [None] * dist.get_world_size()
    dist.all_gather_object(tensors, tensor.cpu())
    assert all(torch.equal(other, tensors[0]) for other in tensors)


@on_ranks(2, 4, gpu=True)
def test_every_sharding_and_method_equals_one_process(mesh):
    layouts = [("experts", method) for method in METHODS] + [("partial", "auto"), ("replicated", "auto")]
    for tokens, (sharding, method), shared_partial in itertools.product([0, 1, 7, 33], layouts, [False, True]):
        op = moe_case(tokens)
        out = Moe.overload(**share_of(op, mesh, sharding, shared_partial, method=method))
        assert_near(out.cpu(), moe_oracle(op), torch.float32)
        assert_same_on_all_ranks(out)


@on_ranks(2, 4, gpu=True)
def test_generated_kernels_and_a_rank_that_gets_no_token(mesh):
    op = moe_case(5, dtype=torch.bfloat16, expert_ids=torch.tensor([[0, 1], [1, -1], [0, 0], [99, 1], [1, 0]]))
    kernels = "triton" if mesh.device_type == "cuda" else "interpret"
    for method in METHODS:
        assert_near(
            Moe.overload(**share_of(op, mesh, method=method, kernels=kernels)).cpu(), moe_oracle(op), op.hidden.dtype
        )


@on_ranks(2, 4, gpu=True)
def test_ranks_with_their_own_tokens_are_padded_and_agree_on_a_method(mesh):
    counts, rank = [9, 0, 3, 1][: mesh.size()], mesh.get_local_rank()
    op = moe_case(sum(counts))
    mine = {name: getattr(op, name).split(counts)[rank] for name in PER_TOKEN}
    for method, padded_tokens in itertools.product(METHODS, [0, 9]):
        # Only rank 0 has this many tokens of its own.
        with all_to_all_from(mesh, 8 if method == "all_to_all" else 100), measure_traffic() as sent:
            out = Moe.overload(**share_of(op, mesh, split_tokens=True, padded_tokens=padded_tokens, **mine))
        assert_near(out.cpu(), moe_oracle(op).split(counts)[rank], torch.float32)
        assert ("all_to_all" in sent, "all_reduce" in sent) == (method == "all_to_all", method == "all_gather")


@on_ranks(2, 4)
def test_bytes_sent(mesh):
    ranks, op = mesh.size(), moe_case(8, expert_ids=torch.tensor([[0, 7]] * 8))
    with measure_traffic() as sent:
        Moe.overload(**share_of(op, mesh, method="all_gather"))
    assert sent == {"all_reduce": 2 * op.hidden.nbytes * (ranks - 1) // ranks}
    with measure_traffic() as sent:
        Moe.overload(**share_of(op, mesh, method="all_to_all"))
    # The first and the last rank hold the chosen experts. A row goes out with 2 ids and 2 weights.
    share, row, is_chosen = 8 // ranks, 48 * 4, mesh.get_local_rank() in (0, ranks - 1)
    there, back = (2 - is_chosen) * share * (row + 2 * 8 + 2 * 4), is_chosen * (8 - share) * row
    assert sent == {"all_to_all": 8 * (ranks - 1) + there + back, "all_gather": share * row * (ranks - 1)}


@pytest.mark.parametrize(
    ("batch", "ranks", "method"),
    [
        (Workload(32, 8, split_tokens=True), 8, "all_gather"),
        (Workload(4096, 8, split_tokens=True), 8, "all_to_all"),
        (Workload(4096, 8), 8, "all_gather"),
        (Workload(4096, 8), 32, "all_to_all"),
        (Workload(4096, 8, partial_shared=True), 32, "all_gather"),
    ],
)
def test_the_default_policy_takes_the_all_to_all_only_where_it_sends_less(batch, ranks, method):
    assert Policy().method(batch, ranks) == method


def without_guards(function, *example):
    """Compiles once, and returns the compiled graph itself, as an engine that drops Dynamo's guards calls it."""
    graphs = []

    def backend(module, inputs):
        # Inductor's own checks on the way in are of strides and of sizes that must be equal, and they stay.
        graphs.append((latentc.backend.backend(module, inputs), inputs))
        return graphs[-1][0]

    for tensor in example:
        torch._dynamo.mark_dynamic(tensor, 0)
    torch.compile(function, backend=backend, fullgraph=True)(*example)
    ((graph, inputs),) = graphs

    def call(*tensors):
        given = {id(old): new for old, new in zip(example, tensors, strict=True)}
        return graph(*(len(tensors[0]) if isinstance(i, torch.SymInt) else given.get(id(i), i) for i in inputs))[0]

    return call


SIZES = pytest.mark.parametrize(("traced", "called"), [(256, 4), (4, 256)])


@SIZES
@on_ranks(2, gpu=True)
def test_one_compiled_moe_graph_takes_either_method(mesh, traced, called):
    layer = moe_case()
    fixed = {name: value for name, value in share_of(layer, mesh, shared_partial=True).items() if name not in PER_TOKEN}

    def batch(tokens):
        op = dataclasses.replace(layer, **{name: getattr(moe_case(tokens), name) for name in PER_TOKEN})
        return [getattr(op, name).to(mesh.device_type) for name in PER_TOKEN], moe_oracle(op)

    with all_to_all_from(mesh, 100):
        graph = without_guards(lambda *routing: latentc.ops.moe(*routing, **fixed), *batch(traced)[0])
        for tokens in (called, traced):
            routing, want = batch(tokens)
            with measure_traffic() as sent:
                assert_near(graph(*routing).cpu(), want, torch.float32)
            assert ("all_to_all" in sent) == (tokens == 256)


@torch.library.custom_op("latentc_tests::engine_experts", mutates_args=())
def engine_experts(partial: torch.Tensor) -> torch.Tensor:
    """An engine's own experts, whose all-to-all returns a result that is already reduced."""
    routed = partial.clone()
    if method_for(DeviceMesh.from_group(dist.group.WORLD, "cpu"), len(routed), 2, partial_shared=True) == "all_to_all":
        dist.all_reduce(routed)
    return routed


engine_experts.register_fake(torch.empty_like)


@SIZES
@on_ranks(2)
@pytest.mark.slow
def test_reduce_if_needed_is_right_where_a_traced_decision_is_wrong(mesh, traced, called):
    group, term = group_name(mesh), mesh.get_local_rank() + 1.0

    def inside(routed, shared):
        return latentc.ops.reduce_if_needed(engine_experts(routed), shared, group, 2)

    def outside(routed, shared):
        routed = engine_experts(routed)
        total = shared.clone() if routed.shape[0] >= 100 else shared + routed
        dist.all_reduce(total)
        return total + routed if routed.shape[0] >= 100 else total

    def batch(tokens):
        return torch.full((tokens, 3), 10 * term), torch.full((tokens, 3), term)

    # Summed twice, or not at all.
    frozen = 63 if traced == 4 else 3 + 10 * term
    with all_to_all_from(mesh, 100):
        for layer, at_other_size in ((inside, 33), (outside, frozen)):
            graph = without_guards(layer, *batch(traced))
            assert (graph(*batch(traced)) == 33).all()
            assert (graph(*batch(called)) == at_other_size).all()


@on_ranks(2)
def test_the_verifier_refuses_a_routed_reduction_outside_the_op(mesh):
    def layer(op):
        total = (Moe.overload(**op).view(1, 5, 48) + 1).double()
        dist.all_reduce(total)
        return total

    for op in (vars(moe_case()), share_of(moe_case(), mesh)):
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="reduced outside their op") as failure:
            Rewritten(layer)(op)
        assert isinstance(failure.value.inner_exception, VerificationError)


@on_ranks(4)
def test_mistakes_are_reported_before_any_collective(mesh):
    grid = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("a", "b"))
    pair = DeviceMesh("cpu", [0, 1])
    with pytest.raises(ValueError, match="must agree on one policy"):
        set_policy(mesh, Policy(all_to_all_from=mesh.get_local_rank()))
    assert method_for(mesh, 64, 2) == "all_gather"
    # Only the last rank makes these calls, so one that reached a collective would hang.
    if mesh.get_local_rank() < 3:
        return
    mistakes = {
        "6 experts do not divide among 4 ranks": lambda: shard_experts(torch.zeros(6, 2, 2), mesh),
        "10 heads do not divide among 4 ranks": lambda: parallel.shard_heads(torch.zeros(2, 10), mesh, 1),
        "6 heads do not divide among 4 ranks": lambda: latentc.ops.merge_shards(
            group_name(mesh), torch.zeros(1, 1, 6, 8), torch.zeros(1, 1, 6), own_heads=True
        ),
        "has 2 dimensions": lambda: parallel.DecodeContext(grid),
        "not in the mesh": lambda: set_policy(pair, Policy()),
        "must be a DeviceMesh": lambda: group_name(dist.group.WORLD),
        "needs sharding=": lambda: Moe.overload(**share_of(moe_case(), mesh, "partial", method="all_to_all")),
        "padded_tokens is 2": lambda: Moe.overload(**share_of(moe_case(), mesh, split_tokens=True, padded_tokens=2)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()

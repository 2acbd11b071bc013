"""The pass that finds experts, on parallel layers that are written by hand. Eager gives the right result."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.functional import linear, silu

from latentc.ir import Moe
from latentc.ir.reductions import summing_group
from latentc.runtime.parallel import Policy, set_policy
from latentc.testing import Rewritten, check_rewrite
from tests.parallel.moe_cases import moe_case
from tests.parallel.world import on_ranks


def experts(x, ids, weights, gate, up, down):
    def product(matrices, rows):
        return torch.bmm(matrices[ids.flatten()], rows[..., None])[..., 0]

    rows = x.repeat_interleave(2, 0)
    rows = product(down, silu(product(gate, rows)) * product(up, rows))
    return (rows.view(-1, 2, 48) * weights[..., None]).sum(1)


def summed(tensor, op=dist.ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor


def in_runs(ids, rank):
    return ids // 4 == rank, ids % 4


def in_turns(ids, rank):
    return ids % 2 == rank, ids // 2


def layer_of(mesh, finish, placement=in_runs):
    """Each rank has weights of its own, and both have the same tokens and router."""
    rank, x, scores = mesh.get_local_rank(), torch.randn(5, 48), torch.rand(5, 8)
    torch.manual_seed(rank + 1)
    op = moe_case(experts=4)

    def layer(x, scores):
        weights, ids = scores.topk(2)
        owned, local = placement(ids, rank)
        routed = experts(x, local, weights.masked_fill(~owned, 0), op.gate_weight, op.up_weight, op.down_weight)
        shared = linear(silu(linear(x, op.shared_gate_weight)) * linear(x, op.shared_up_weight), op.shared_down_weight)
        return finish(routed, shared)

    return layer, x, scores


@pytest.mark.parametrize(("placement", "sharding"), [(in_runs, "experts"), (in_turns, "partial")])
@on_ranks(2)
def test_one_reduction_of_both_terms(mesh, placement, sharding):
    set_policy(mesh, Policy(all_to_all_from=0))
    rewritten = check_rewrite(*layer_of(mesh, lambda routed, shared: summed(routed + shared), placement))
    set_policy(mesh, Policy())
    (call,) = rewritten.calls(Moe)
    assert call["sharding"] == sharding and call["shared_partial"]
    assert not any(map(summing_group, rewritten.graphs[0].nodes))


@on_ranks(2)
def test_a_reduction_that_the_op_cannot_take_over_leaves_the_experts_alone(mesh):
    finishes = [
        lambda routed, shared: summed(2 * routed + shared),
        lambda routed, shared: summed(routed, dist.ReduceOp.MAX),
        lambda routed, shared: summed(routed.clone()) + routed.sin(),
    ]
    for finish in finishes:
        torch.manual_seed(0)
        rewritten = check_rewrite(*layer_of(mesh, finish))
        assert not rewritten.ops and "summed across ranks" in rewritten.declined[0].reason


@on_ranks(2)
def test_dtensors_go_in_and_out_of_a_rewritten_graph(mesh):
    op = moe_case(shared=0)
    table = distribute_tensor(torch.randn(48, 48), mesh, [Shard(0)])

    def layer(x, ids, weights, table):
        x = linear(DTensor.from_local(x, mesh, [Replicate()]), table).full_tensor()
        out = experts(x, ids, weights, op.gate_weight, op.up_weight, op.down_weight)
        return linear(DTensor.from_local(out, mesh, [Replicate()]), table), table.to_local().sum()

    rewritten = Rewritten(layer, dynamic=None)
    for tokens in (5, 7, 9):
        inputs = torch.randn(tokens, 48), torch.randint(8, (tokens, 2)), torch.rand(tokens, 2), table
        (out, total), (want, want_total) = rewritten(*inputs), layer(*inputs)
        assert out.placements == want.placements and total == want_total
        torch.testing.assert_close(out.to_local(), want.to_local(), atol=1e-3, rtol=1e-4)
    assert [report.ops for report in rewritten.reports] == [{"moe": 1}] * 2

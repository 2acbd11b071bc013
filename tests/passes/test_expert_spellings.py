"""Routed experts lower however they are indexed, contracted and summed."""

import pytest
import torch
import torch.nn.functional as F

from latentc.testing import Rewritten, check_rewrite
from tests.passes.programs import cases, targets

T, D, W, E, K = 6, 32, 16, 4, 2
MOE = {"moe": 1}


def arguments(dtype=torch.float32, tokens=(T,)):
    shapes = (E, D), (E, W, D), (E, W, D), (E, D, W)
    return [t.to(dtype) for t in (torch.randn(*tokens, D), *(torch.randn(s) / s[-1] ** 0.5 for s in shapes))]


def routed(x, router):
    return F.linear(x.float(), router.float()).softmax(-1).topk(K)


def looked_up(combine, look=lambda stack, ids: stack[ids], activate=F.silu):
    def experts(x, router, gate, up, down):
        share, ids = routed(x, router)
        gates, ups = (torch.einsum("...d,...kwd->...kw", x, look(stack, ids)) for stack in (gate, up))
        return combine(activate(gates) * ups, look(down, ids), share.to(x.dtype))

    return experts


def down_by(inner, down):
    return (down @ inner[..., None])[..., 0]


def by_einsum(inner, down, share):
    return torch.einsum("...kd,...k->...d", down_by(inner, down), share)


def by_index_add(inner, down, share):
    rows = (down_by(inner, down) * share[..., None]).flatten(0, 1)
    return torch.zeros(T, D).index_add_(0, torch.arange(T).repeat_interleave(K), rows)


def slot_by_slot(x, router, gate, up, down):
    share, ids = routed(x, router)
    ids, rows = ids.T.flatten(), x.repeat(K, 1)[..., None]
    out = down[ids] @ (F.silu(gate[ids] @ rows) * (up[ids] @ rows))
    return (out.view(K, T, D) * share.T[..., None]).sum(0)


LOOKED_UP = {
    "einsum": looked_up(by_einsum),
    "matmul": looked_up(lambda inner, down, share: (share[:, None] @ down_by(inner, down))[:, 0]),
    "one contraction": looked_up(
        lambda inner, down, share: torch.einsum("tkw,tkdw->td", inner * share[..., None], down)
    ),
    "three operands": looked_up(lambda inner, down, share: torch.einsum("tkw,tkdw,tk->td", inner, down, share)),
    "weighted first": looked_up(lambda inner, down, share: down_by(inner * share[..., None], down).sum(1)),
    "scaled": looked_up(lambda inner, down, share: (2.5 * down_by(inner, down) * share[..., None]).sum(-2)),
    "multiply and sum": looked_up(
        lambda inner, down, share: ((down * inner[:, :, None]).sum(-1) * share[..., None]).sum(1)
    ),
    "index_add": looked_up(by_index_add),
    "index_select": looked_up(by_einsum, lambda stack, ids: stack.index_select(0, ids.flatten()).unflatten(0, (T, K))),
    "embedding": looked_up(
        by_einsum, lambda stack, ids: F.embedding(ids, stack.flatten(1)).view(T, K, *stack.shape[1:])
    ),
    "sigmoid": looked_up(by_einsum, activate=lambda gate: gate * gate.sigmoid()),
    "slot by slot": slot_by_slot,
}


@pytest.mark.parametrize("experts", cases(LOOKED_UP, quick=["einsum", "one contraction", "index_add"]))
def test_weights_that_are_looked_up(experts):
    rewritten = check_rewrite(experts, *arguments())
    assert (rewritten.ops, rewritten.declined) == (MOE, [])
    assert not {"index", "index_select", "embedding"} & set(targets(rewritten))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_tokens_in_two_dimensions_beside_a_shared_expert(dynamic):
    def experts(x, router, gate, up, down):
        shared = F.linear(F.silu(F.linear(x, gate[0])) * F.linear(x, up[1]), down[2])
        return LOOKED_UP["einsum"](x, router, gate, up, down) + shared

    given = arguments(tokens=(3, 5))
    if dynamic:
        torch._dynamo.mark_dynamic(given[0], 1)
    compiled = Rewritten(experts)
    torch.testing.assert_close(compiled(*given), experts(*given), atol=1e-4, rtol=1e-4)
    assert compiled.ops == MOE
    assert targets(compiled).count("linear") == 1


def test_ids_that_are_passed_in():
    def experts(x, share, ids, gate, up, down):
        inner = F.silu(torch.einsum("td,tkwd->tkw", x, gate[ids])) * torch.einsum("td,tkwd->tkw", x, up[ids])
        return by_einsum(inner, down[ids], share)

    x, _, *stacks = arguments()
    rewritten = check_rewrite(experts, x, torch.rand(T, K), torch.randint(-E, E, (T, K)), *stacks)
    assert rewritten.ops == MOE
    with pytest.raises((IndexError, ValueError), match="expert"):
        rewritten(x, torch.rand(T, K), torch.full((T, K), E), *stacks)


def histogram(ids, ordered):
    return torch.histc(ordered.float(), E, 0, E - 1).cumsum(0)


def scattered(x, out, order):
    return torch.zeros_like(x).scatter_add(0, (order // K)[:, None].expand(-1, D), out)


def grouped(count=histogram, combine=scattered, weigh=lambda share, order: share.flatten()[order], early=False):
    def experts(x, router, gate, up, down):
        share, ids = routed(x, router)
        ordered, order = ids.flatten().sort()
        ends, weights = count(ids, ordered).int(), weigh(share, order)[:, None]

        def product(rows, stack):
            return torch._grouped_mm(rows.bfloat16(), stack.bfloat16().mT, offs=ends)

        rows = x.gather(0, (order // K)[:, None].expand(-1, D)) * (weights if early else 1)
        out = product(F.silu(product(rows, gate)) * product(rows, up), down)
        return combine(x, (out if early else out * weights).to(x.dtype), order)

    return experts


def assigned_back(x, out, order):
    back = torch.empty_like(out)
    back[order] = out
    return back.view(T, K, D).sum(1)


GROUPED = {
    "scatter_add": grouped(),
    "onto another result": grouped(combine=lambda x, out, order: x.tanh().index_add_(0, order // K, out)),
    "index_put": grouped(combine=lambda x, out, order: torch.zeros_like(x).index_put_((order // K,), out, True)),
    "a table of tokens": grouped(
        combine=lambda x, out, order: x.new_zeros(T, D).index_add(0, torch.arange(T).repeat_interleave(K)[order], out)
    ),
    "assigned back": grouped(combine=assigned_back),
    "scaled weights": grouped(weigh=lambda share, order: share.flatten().index_select(0, order) * 2.5),
    "a histogram up to the count": grouped(lambda ids, _: torch.histc(ids.float(), E, 0, E).cumsum(0)),
    "one_hot": grouped(lambda ids, _: F.one_hot(ids, E).sum((0, 1)).cumsum(0)),
    "a comparison": grouped(lambda ids, _: (ids.view(-1, 1) == torch.arange(E)).sum(0).cumsum(0)),
    "added ones": grouped(lambda _, ids: ids.new_zeros(E).scatter_add_(0, ids, torch.ones_like(ids)).cumsum(0)),
    "searchsorted": grouped(lambda _, ordered: torch.searchsorted(ordered, torch.arange(E), right=True)),
}
NEAR_MISSES = {
    "weighted inputs": grouped(early=True),
    "weights in another order": grouped(weigh=lambda share, order: share.flatten()),
    "weights sorted by themselves": grouped(weigh=lambda share, order: share.flatten().sort().values),
    "added to other tokens": grouped(combine=lambda x, out, order: torch.zeros_like(x).index_add(0, order % T, out)),
    "offsets of other ids": grouped(lambda ids, _: histogram(ids, E - 1 - ids.flatten())),
    "offsets from the left": grouped(lambda _, ids: torch.searchsorted(ids, torch.tensor([0, 1, 2, E]))),
}


@pytest.mark.parametrize("experts", cases(GROUPED, quick=["scatter_add", "onto another result", "searchsorted"]))
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
def test_rows_that_are_sorted(experts, dtype):
    given, compiled = arguments(dtype), Rewritten(experts)
    torch.testing.assert_close(compiled(*given), experts(*given), atol=3e-2, rtol=3e-2)
    assert (compiled.ops, compiled.declined) == (MOE, [])
    assert "_grouped_mm" not in targets(compiled)


@pytest.mark.parametrize("experts", cases(NEAR_MISSES, quick=["weights sorted by themselves"]))
def test_near_misses_are_declined_once(experts):
    rewritten = check_rewrite(experts, *arguments(torch.bfloat16))
    assert not rewritten.ops
    assert [declined.what for declined in rewritten.declined] == ["experts"]


@pytest.mark.slow
def test_a_count_that_breaks_the_graph_is_named():
    counted = grouped(lambda _, ordered: ordered.bincount(minlength=E).cumsum(0))
    rewritten = check_rewrite(counted, *arguments(torch.bfloat16))
    assert any("bincount" in declined.reason for declined in rewritten.declined)


@pytest.mark.parametrize("name", ["einsum", pytest.param("weighted first", marks=pytest.mark.slow), "slot by slot"])
def test_under_autocast(name):
    def experts(x, router, *stacks):
        with torch.autocast("cpu", torch.bfloat16):
            return LOOKED_UP[name](x, router, *stacks)

    given, compiled = arguments(), Rewritten(experts)
    torch.testing.assert_close(compiled(*given), experts(*given), atol=3e-2, rtol=3e-2)
    assert (compiled.ops, compiled.declined) == (MOE, [])


def test_a_loop_is_told_its_cure():
    def experts(x, router, gate, up, down):
        share, ids = routed(x, router)
        total = torch.zeros_like(x)
        for expert in range(E):
            tokens, slots = torch.where(ids == expert)
            inner = F.silu(F.linear(x[tokens], gate[expert])) * F.linear(x[tokens], up[expert])
            total[tokens] += F.linear(inner, down[expert]) * share[tokens, slots, None]
        return total

    given, looping, cured = arguments(), Rewritten(experts), Rewritten(LOOKED_UP["einsum"])
    torch.testing.assert_close(looping(*given), cured(*given), atol=1e-4, rtol=1e-4)
    assert ["stack their weights, and gather" in declined.reason for declined in looping.declined] == [True]
    assert cured.ops == MOE

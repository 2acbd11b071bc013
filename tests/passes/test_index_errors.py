"""An index that eager rejects is still an error when a pass removes the op that would have rejected it."""

import pytest
import torch
import torch.nn.functional as F

from latentc.ir.index_checks import CheckIndices
from latentc.passes.analysis.tracer import Tracer
from latentc.testing import Rewritten
from tests.passes import test_cache_writes as cache_writes
from tests.passes.programs import S, assert_matches, operands, sdpa, spelt_out

slow = pytest.mark.slow
EXPERTS = 5


def assert_rejects(rewritten, *args, match):
    with pytest.raises((IndexError, RuntimeError), match=r"out of|must be"):
        rewritten.function(*(argument.clone() for argument in args))
    with pytest.raises(ValueError, match=match):
        rewritten(*args)


def experts(pick=lambda table, ids: table[ids], route=lambda ids: ids):
    def layer(x, gate, up, down, weights, routing):
        rows, ids = x.repeat_interleave(2, 0)[..., None], route(routing).reshape(-1)
        inner = F.silu(torch.bmm(pick(gate, ids), rows)) * torch.bmm(pick(up, ids), rows)
        return (torch.bmm(pick(down, ids), inner).squeeze(-1) * weights.reshape(-1, 1)).view(7, 2, 16).sum(1)

    return layer


def expert_operands():
    return [torch.randn(shape) / 3 for shape in [(7, 16), *[(EXPERTS, 24, 16)] * 2, (EXPERTS, 16, 24), (7, 2)]]


@pytest.mark.parametrize(
    ("pick", "lowest"),
    [(lambda table, ids: table[ids], -EXPERTS), (lambda table, ids: table.index_select(0, ids), 0)],
    ids=["index", "index_select"],
)
def test_an_id_that_names_no_expert(pick, lowest):
    ids = torch.randint(lowest, EXPERTS, (7, 2))
    rewritten = assert_matches(experts(pick), *expert_operands(), ids, ops={"moe": 1})
    for bad in (EXPERTS, lowest - 1):
        ids[3, 1] = bad
        assert_rejects(rewritten, *expert_operands(), ids, match=f"an expert holds {bad}")


@slow
def test_a_routers_own_choice_needs_no_check_unless_it_has_more_experts():
    layer = experts(route=lambda logits: logits.topk(2).indices)
    assert not assert_matches(layer, *expert_operands(), torch.randn(7, EXPERTS), ops={"moe": 1}).calls(CheckIndices)
    assert_rejects(Rewritten(layer), *expert_operands(), torch.arange(9.0).repeat(7, 1), match="an expert holds 8")


@slow
def test_inductor_keeps_the_check():
    compiled = torch.compile(experts(), backend="latentc")
    with pytest.raises(ValueError, match="an expert holds 9"):
        compiled(*expert_operands(), torch.full((7, 2), 9))


@pytest.mark.parametrize("check", [False, pytest.param(True, marks=slow)])
def test_off_the_cpu_only_the_option_keeps_the_check(check):
    rewritten = Rewritten(experts(), options={"check": check})
    rewritten(*(tensor.to("meta") for tensor in (*expert_operands(), torch.zeros(7, 2).long())))
    assert rewritten.ops == {"moe": 1}
    assert [call["checked"] for call in rewritten.calls(CheckIndices)] == [True] * check


@pytest.mark.gpu
def test_on_a_gpu_under_check():
    args = [tensor.cuda() for tensor in (*expert_operands(), torch.full((7, 2), 9))]
    assert not torch.compile(experts(), backend="latentc")(*args).any()
    with pytest.raises(ValueError, match="an expert holds 9"):
        torch.compile(experts(), backend="latentc", options={"check": True})(*args)


UNUSED = {
    "index": (lambda table, at: table[:, at] + 1, -4),
    "embedding": (lambda table, at: F.embedding(at, table.T), 0),
    "index_select": (lambda table, at: table.index_select(-1, at), 0),
    "gather": (lambda table, at: table.gather(1, at[None]).sum(), 0),
    "take": (lambda table, at: table[:2, :2].take(at), -4),
    "scatter": (lambda table, at: table.scatter(1, at[None], 1.0), 0),
    "scatter_": (lambda table, at: torch.zeros(4).scatter_(0, at, 1.0), 0),
    "index_copy": (lambda table, at: table.index_copy(1, at, table[:, :1]), 0),
    "index_fill": (lambda table, at: table.index_fill(1, at, 1.0), -4),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "index")) for name in UNUSED])
def test_an_op_whose_result_is_unused(name):
    (use, lowest), table = UNUSED[name], torch.randn(6, 4)

    def layer(table, at, *rest):
        use(table, at)
        return sdpa(*rest)

    rewritten = assert_matches(layer, table, torch.tensor([lowest]), *operands())
    for bad in (4, lowest - 1):
        with pytest.raises((IndexError, RuntimeError)):
            use(table, torch.tensor([bad]))
        with pytest.raises((ValueError, RuntimeError), match=f"{bad}"):
            rewritten(table, torch.tensor([bad]), *operands())


@slow
def test_a_shift_that_cancels_in_the_softmax():
    def layer(shifts, at, *rest):
        return spelt_out(lambda scores: scores - (scores.amax(-1, keepdim=True) + shifts[at]))(*rest)

    rewritten = assert_matches(layer, torch.randn(4), torch.tensor([1]), *operands())
    assert_rejects(rewritten, torch.randn(4), torch.tensor([4]), *operands(), match="`index` holds 4")


@slow
def test_an_assertion_stays():
    def layer(q, *rest):
        assert (q < 100).all()
        return sdpa(q, *rest)

    q, *rest = operands()
    with pytest.raises(RuntimeError, match="assertion"):
        assert_matches(layer, q, *rest)(q + 200, *rest)


@slow
@pytest.mark.parametrize(
    ("write", "lowest"),
    [(cache_writes.index_copy, 0), (cache_writes.scatter, 0), (cache_writes.index_put, -S)],
)
@pytest.mark.parametrize("kernels", ["reference", "interpret"])
def test_a_position_outside_the_cache(write, lowest, kernels):
    *args, _ = cache_writes.arguments()
    layer, options = cache_writes.layer(write), {"kernels": kernels}
    rewritten = assert_matches(
        layer, *args, torch.tensor([lowest, 2, S - 1]), ops=cache_writes.ONE_LAYER, options=options
    )
    for bad in (S, lowest - 1):
        assert_rejects(rewritten, *args, torch.tensor([1, bad, 2]), match="out of bounds")


def count_steps(monkeypatch):
    step, steps = Tracer._step, []
    monkeypatch.setattr(Tracer, "_step", lambda *args: steps.append(1) or step(*args))
    return steps


@slow
def test_a_renumbering_is_read_once_a_node(monkeypatch):
    def route(logits):
        ids = logits.topk(2).indices
        for _ in range(14):
            ids = torch.where(ids >= 0, ids, ids)
        return ids

    steps = count_steps(monkeypatch)
    rewritten = assert_matches(experts(route=route), *expert_operands(), torch.randn(7, EXPERTS), ops={"moe": 1})
    assert len(steps) < 2000 and not rewritten.calls(CheckIndices)


@slow
def test_indices_of_indices_are_not_traced_along_every_path(monkeypatch):
    def layer(q, latent, rope, weight):
        at = torch.arange(S)
        for _ in range(14):
            at = torch.arange(S).expand(S, S)[at, at]
        return sdpa(q, latent, rope, weight, torch.ones(S, S, dtype=torch.bool).tril()[at, at][None])

    steps = count_steps(monkeypatch)
    assert_matches(layer, *operands())
    assert len(steps) < 2000

"""A block that is there and not lowered gets a warning with its true reason, and nothing else gets one."""

import math
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import latentc
from latentc.testing import Rewritten

BATCH, HEADS, QUERIES, KEYS, LATENT, NOPE, ROPE, VALUE = 2, 4, 3, 12, 20, 16, 8, 24
HIDDEN, EXPERTS, WIDTH = 40, 5, 28


def cut():
    torch._dynamo.graph_break()


def whole():
    pass


CUT_AT = rf"a graph break at \S*test_misses.py:{cut.__code__.co_firstlineno + 1} "


def misses(function, *args):
    compiled = Rewritten(function)
    torch.testing.assert_close(compiled(*args), function(*args), atol=1e-3, rtol=1e-3)
    explanation = latentc.Explanation(compiled.reports)
    assert not explanation.notes and not explanation.failure
    return explanation


def assert_one_miss(explanation, what, reason):
    assert [miss.what for miss in explanation.declined] == [what], explanation
    assert re.search(reason, explanation.declined[0].reason), explanation
    assert "test_misses.py:" in explanation.declined[0].source


def operands():
    sizes = (BATCH, HEADS, QUERIES, NOPE + ROPE), (BATCH, KEYS, LATENT), (BATCH, KEYS, ROPE)
    return [*map(torch.randn, sizes), torch.randn(HEADS * (NOPE + VALUE), LATENT) / 5]


def plain(q, key, value):
    return (q @ key.mT).softmax(-1) @ value


def attention(attend=plain, **at):
    first, projected, joined = (at.get(name, whole) for name in ("first", "projected", "joined"))

    def layer(q, latent, rope, up):
        latent = latent.tanh()
        first()
        expanded = F.linear(latent, up)
        projected()
        nope, value = expanded.unflatten(-1, (HEADS, -1)).transpose(1, 2).split([NOPE, VALUE], -1)
        key = torch.cat([nope, rope[:, None].expand(-1, HEADS, -1, -1)], -1)
        joined()
        return attend(q, key, value)

    return layer


def absorbed(scored=whole, normalised=whole):
    def layer(q, latent, rope, up):
        scores = torch.einsum("bhqc,bkc->bhqk", q[..., :LATENT], latent) + q[..., -ROPE:] @ rope[:, None].mT
        scored()
        weights = scores.softmax(-1)
        normalised()
        return weights @ latent[:, None]

    return layer


def cut_scores(q, key, value):
    scores = q @ key.mT
    cut()
    return scores.softmax(-1) @ value


CUT = {
    "after the up-projection": attention(projected=cut),
    "after the keys are joined": attention(joined=cut),
    "absorbed, after the scores": absorbed(scored=cut),
    "absorbed, after the softmax": absorbed(normalised=cut),
    "in a function that it calls": attention(cut_scores),
}


@pytest.mark.parametrize("case", CUT)
def test_a_graph_break_inside_an_attention_is_named(case):
    assert_one_miss(misses(CUT[case], *operands()), "attention", CUT_AT)


def test_a_graph_break_before_the_up_projection_is_harmless():
    explanation = misses(attention(first=cut), *operands())
    assert explanation.ops == {"mla_attention": 1} and not explanation.declined


@torch.library.custom_op("elsewhere::attend", mutates_args=())
def attention_kernel(q: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return plain(q, key, value)


attention_kernel.register_fake(plain)


def blockwise(q, key, value):
    top, total, out = q.new_full((*q.shape[:-1], 1), -math.inf), 0, 0
    for keys, values in zip(key.split(4, -2), value.split(4, -2), strict=True):
        scores = q @ keys.mT
        top, before = torch.maximum(top, scores.amax(-1, keepdim=True)), top
        weights, rescale = (scores - top).exp(), (before - top).exp()
        total, out = total * rescale + weights.sum(-1, keepdim=True), out * rescale + weights @ values
    return out / total


OTHER_FORMS = {
    "flex_attention": (flex_attention, "flex_attention, which the passes cannot see into"),
    "a custom op": (attention_kernel, "elsewhere.attend, which the passes cannot see into"),
    "blockwise": (blockwise, "block by block"),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("form", OTHER_FORMS)
def test_attention_in_another_form(form):
    attend, reason = OTHER_FORMS[form]
    assert_one_miss(misses(attention(attend), *operands()), "attention", reason)


@pytest.mark.parametrize("attend", [plain, F.scaled_dot_product_attention])
def test_the_forms_that_those_warnings_recommend_lower(attend):
    explanation = misses(attention(attend), *operands())
    assert explanation.ops == {"mla_attention": 1} and not explanation.declined


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("attend", [flex_attention, attention_kernel, blockwise, cut_scores])
def test_ordinary_attention_in_those_forms_is_quiet(attend):
    def layer(x, weight):
        q, key, value = F.linear(x, weight).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return attend(q, key[:, :1].expand_as(key), value[:, :1].expand_as(value))

    assert not misses(layer, torch.randn(BATCH, KEYS, HIDDEN), torch.randn(3 * HEADS * 16, HIDDEN) / 8).declined


def test_a_vector_joined_to_every_row_is_not_a_rope_key():
    def condition(points, centre, weight):
        joined = torch.cat([points, centre[:, None].expand(-1, HEADS, -1, -1)], -1)
        cut()
        return F.linear(joined, weight) + points.sum(-1, keepdim=True)

    q, _, _, _ = operands()
    assert not misses(condition, q, q[:, 0, :, :ROPE], torch.randn(7, NOPE + 2 * ROPE)).declined


def sparse(score=lambda products, gate: (products.relu() * gate[..., None]).sum(2), **at):
    scored, picked, masked = (at.get(name, whole) for name in ("scored", "picked", "masked"))

    def layer(q, latent, rope, up, index_q, index_key, gate):
        scores = score(torch.einsum("bqhd,bkd->bqhk", index_q, index_key), gate)
        scored()
        picks = scores.topk(4).indices
        picked()
        mask = torch.zeros(BATCH, QUERIES, KEYS, dtype=torch.bool).scatter(-1, picks, True)[:, None]
        masked()
        return attention(lambda *args: F.scaled_dot_product_attention(*args, mask))(q, latent, rope, up)

    sizes = (BATCH, QUERIES, 16, 8), (BATCH, KEYS, 8), (BATCH, QUERIES, 16)
    return layer, *operands(), *map(torch.randn, sizes)


def test_an_indexer_of_another_formula():
    assert_one_miss(misses(*sparse(lambda products, gate: products.amax(2))), "indexer", "maxima")


@pytest.mark.parametrize(("place", "what"), [("scored", "indexer"), ("masked", "selection")])
def test_a_graph_break_inside_a_selection_is_named(place, what):
    assert_one_miss(misses(*sparse(**{place: cut})), what, CUT_AT)


def test_a_graph_break_after_the_top_k_is_harmless():
    explanation = misses(*sparse(picked=cut))
    assert explanation.ops == {"indexer_topk": 1, "sparse_attention": 1} and not explanation.declined


def expert_operands():
    sizes = (6, HIDDEN), (EXPERTS, HIDDEN), *[(EXPERTS, WIDTH, HIDDEN)] * 2, (EXPERTS, HIDDEN, WIDTH)
    return [torch.randn(size) / 3 for size in sizes]


def route(x, router):
    return F.linear(x, router).softmax(-1).topk(2)


def mlp(rows, gate, up, down):
    return F.linear(F.silu(F.linear(rows, gate)) * F.linear(rows, up), down)


def gathered(x, ids, shares, gate, up, down):
    rows, ids = x.repeat_interleave(2, 0)[..., None], ids.flatten()
    out = torch.bmm(down[ids], F.silu(torch.bmm(gate[ids], rows)) * torch.bmm(up[ids], rows))
    return (out.view(-1, 2, HIDDEN) * shares[..., None]).sum(1)


SCHEMA = "(Tensor x, Tensor ids, Tensor shares, Tensor gate, Tensor up, Tensor down) -> Tensor"
experts_kernel = torch.library.custom_op("elsewhere::experts", gathered, mutates_args=(), schema=SCHEMA)
experts_kernel.register_fake(lambda x, *_: torch.empty_like(x))


def unrolled(x, ids, shares, *stacks):
    weights = [(shares * (ids == expert)).sum(-1, keepdim=True) for expert in range(EXPERTS)]
    return sum(weight * mlp(x, *(stack[expert] for stack in stacks)) for expert, weight in enumerate(weights))


def with_a_bias(x, ids, shares, gate, up, down):
    inner = F.silu(torch.einsum("td,tkwd->tkw", x, gate[ids])) * torch.einsum("td,tkwd->tkw", x, up[ids])
    return ((torch.einsum("tkw,tkdw->tkd", inner, down[ids]) + down[:, :, 0][ids]) * shares[..., None]).sum(1)


def routed(experts, chosen=whole):
    def block(x, router, *stacks):
        shares, ids = route(x, router)
        chosen()
        return experts(x, ids, shares, *stacks)

    return block


def in_a_loop(x, router, gate, up, down):
    (shares, ids), total = route(x, router), torch.zeros_like(x)
    for expert in range(EXPERTS):
        tokens, places = torch.where(ids == expert)
        total[tokens] += mlp(x[tokens], gate[expert], up[expert], down[expert]) * shares[tokens, places, None]
    return total


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (routed(experts_kernel), "elsewhere.experts, which the passes cannot see into"),
        (routed(experts_kernel, chosen=cut), "elsewhere.experts, which the passes cannot see into"),
        (routed(unrolled), "one by one, in a Python loop"),
        (routed(with_a_bias), "not one gated MLP between a gather and a weighted sum"),
        (in_a_loop, "a graph break in a loop of in_a_loop"),
    ],
)
def test_experts_in_another_form(block, reason):
    assert_one_miss(misses(block, *expert_operands()), "experts", reason)


@pytest.mark.parametrize("chosen", [whole, cut])
def test_experts_that_are_stacked_and_gathered_lower_even_after_a_break(chosen):
    explanation = misses(routed(gathered, chosen), *expert_operands())
    assert explanation.ops == {"moe": 1} and not explanation.declined


def test_a_classifiers_top_k_is_not_a_router():
    def best(x, router, *_):
        shares, ids = route(x, router)
        cut()
        return shares * (ids == 1) + shares * (ids == 2)

    assert not misses(best, *expert_operands()).declined


class SeparateExperts(nn.Module):
    """Dynamo compiles no part of this: the loop breaks its graph, and it leaves torch's own modules alone."""

    def __init__(self):
        super().__init__()
        self.a = nn.Linear(HIDDEN, EXPERTS)
        self.b = nn.ModuleList(
            nn.Sequential(nn.Linear(HIDDEN, WIDTH), nn.GELU(), nn.Linear(WIDTH, HIDDEN)) for _ in range(EXPERTS)
        )

    def forward(self, x):
        (shares, ids), total = self.a(x).topk(2), torch.zeros_like(x)
        for number, expert in enumerate(self.b):
            tokens, places = torch.where(ids == number)
            total[tokens] += expert(x[tokens]) * shares[tokens, places, None]
        return total


def test_experts_that_no_graph_shows():
    block = SeparateExperts()
    assert_one_miss(misses(lambda x: x + block(x.tanh()), torch.randn(6, HIDDEN)), "experts", "a module of its own")


def test_strict_raises_for_a_cut_attention():
    with pytest.raises(Exception, match=f"DeclinedError.*{CUT_AT}"):
        torch.compile(attention(joined=cut), backend="latentc", options={"strict": True})(*operands())


def test_strict_about_all_raises_for_experts():
    with pytest.raises(Exception, match=r"DeclinedError.*elsewhere\.experts"):
        torch.compile(routed(experts_kernel), backend="latentc", options={"strict": "all"})(*expert_operands())


def test_what_a_disabled_matcher_leaves_is_no_miss(inductor_settings):
    layer, *args = sparse()
    with warnings.catch_warnings(action="error", category=latentc.DeclinedWarning):
        torch.compile(layer, backend="latentc", options={"disable": ["match_indexer", "match_sparse_attention"]})(*args)

"""The passes' work grows no faster than the graph, however its nodes are shared, and no chain is too long."""

import math

import pytest
import torch
import torch.nn.functional as F

from latentc.passes.analysis.tracer import Tracer
from latentc.testing import check_rewrite
from tests.passes.programs import LATENT, B, H, Q, S, cases, causal, expand, operands, sdpa, spelt_out, split_heads
from tests.passes.test_sparse import K, by_matmul, indexer_operands


def repeated(step, start, count):
    for _ in range(count):
        start = step(start)
    return start


def before_a_top_k(step):
    return lambda count, q, latent, *_: repeated(step, latent, count).topk(K).values


def in_the_scores(step):
    return lambda count, *args: spelt_out(lambda scores: repeated(step, scores, count))(*args)


def in_a_bias(step):
    return lambda count, q, *rest: sdpa(q, *rest, repeated(step, q[..., :S].sin(), count))


def in_a_condition(step):
    return lambda count, *args: sdpa(*args, repeated(step, causal(), count))


def in_the_positions(step):
    return lambda count, *args: sdpa(*args, repeated(step, torch.arange(S), count) <= torch.arange(Q)[:, None] + 10**4)


def in_the_rope_keys(step):
    def attend(count, q, latent, rope, weight):
        key, value = expand(latent, rope, weight)
        shared = repeated(step, rope[:, None].expand(-1, H, -1, -1), count)
        return F.scaled_dot_product_attention(q, torch.cat([key[..., : -rope.shape[-1]], shared], -1), value)

    return attend


def in_the_projection(step):
    def attend(count, q, latent, rope, weight):
        return F.scaled_dot_product_attention(q, *split_heads(repeated(step, F.linear(latent, weight), count), rope))

    return attend


def in_a_new_row(step):
    def attend(count, q, latent, *rest):
        latent.index_copy_(1, torch.arange(Q), repeated(step, q[:, 0, :, :1].expand(B, Q, LATENT).sin(), count))
        return sdpa(q, latent, *rest)

    return attend


def relax(x):
    return x + 0.1 * (x.tanh() - x)


DIAMONDS = {
    "sums before a top-k": before_a_top_k(relax),
    "products before a top-k": before_a_top_k(lambda x: (x * x) * 1e-3),
    "sums in the scores": in_the_scores(lambda x: (x + x) * 0.5),
    "masked sums in a bias": in_a_bias(lambda x: torch.where(causal(), (x + x) * 0.5, -math.inf)),
    "choices in a bias": in_a_bias(lambda x: torch.where(x > 0, x, x * 0.5) + x * 0.1),
    "conjunctions": in_a_condition(lambda x: x & ~(~x | ~x)),
    "shifted conjunctions": in_a_condition(lambda x: x & torch.cat([x, x], 0)[:Q] & x[:1]),
    "sums of positions": in_the_positions(lambda x: x + x - x),
    "rope keys": in_the_rope_keys(lambda x: x.sin() + x.cos()),
    "sums of projections": in_the_projection(lambda x: (x + x) * 0.5),
    "squares in a new row": in_a_new_row(lambda x: x.square()),
    "norms of a new row": in_a_new_row(lambda x: F.layer_norm(x, (LATENT,), eps=1.0)),
}


def steps_taken(function, count, monkeypatch):
    steps, trail = [], Tracer.trail
    with monkeypatch.context() as patched:
        patched.setattr(Tracer, "trail", lambda tracer, access: steps.append(access) or trail(tracer, access))
        rewritten = check_rewrite(function, count, *operands())
    assert not any(report.failure for report in rewritten.reports)
    return len(steps) + len(str(rewritten)) // 100


@pytest.mark.parametrize("function", cases(DIAMONDS, ["sums before a top-k", "conjunctions"]))
def test_twice_the_steps_take_about_twice_the_work(function, monkeypatch):
    assert steps_taken(function, 14, monkeypatch) < 3 * steps_taken(function, 7, monkeypatch)


CHAINS = {
    "sums": before_a_top_k(lambda x: x + x[:1].sin()),
    "factors": in_the_scores(lambda x: x * 1.0001),
    "negations": in_a_condition(lambda x: ~x),
    "complements": in_a_bias(lambda x: 1 - x),
    "positions": in_the_positions(lambda x: x + 1),
    "a new row": in_a_new_row(lambda x: x * 1.0001),
}


@pytest.mark.parametrize("function", cases(CHAINS))
def test_a_chain_may_be_longer_than_pythons_stack(function):
    assert not any(report.failure for report in check_rewrite(function, 1100, *operands(), tolerance=1e-3).reports)


@pytest.mark.slow
def test_an_indexer_is_found_beside_a_long_computation():
    def select(q, keys, weights):
        return (repeated(relax, keys[:, None, :, 0], 40) + by_matmul(q, keys, weights)).topk(K)

    assert check_rewrite(select, *indexer_operands()).ops == {"indexer_topk": 1}

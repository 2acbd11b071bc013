"""Only -inf and a dtype's minimum hide a key. A finite penalty is a bias, and a finite fill is a score."""

import math

import pytest
import torch
import torch.nn.functional as F

from latentc.ir import MlaAttention
from tests.passes.programs import (
    NOPE,
    SCALE,
    B,
    H,
    Q,
    S,
    assert_declines,
    assert_matches,
    cases,
    causal,
    expand,
    operands,
    sdpa,
    spelt_out,
    split_heads,
)
from tests.passes.test_sparse import INDEXER, LOWEST, SPARSE, K, by_matmul, indexer_operands, true_at


def late():
    """Keys that the first query's causal mask leaves none of."""
    return torch.arange(S) > S - Q


def slope():
    return torch.arange(H)[:, None, None] * torch.arange(S) * 0.1


def causally(scores):
    return scores.masked_fill(~causal(), -math.inf)


PENALISED = {
    "added": lambda s: causally(s + (~late()).float() * -1e4),
    "added, and drowning": lambda s: causally(s - (1 - late().float()) * 1e9),
    "added by where": lambda s: causally(s + torch.where(late(), 0.0, -1e9)),
    "added as a triangle": lambda s: s + torch.full((Q, S), -1e9).triu(),
    "added twice": lambda s: s + (~late()) * -1e4 + (~causal()) * -2e4,
    "added to whole rows": lambda s: s - (torch.arange(Q)[:, None] == 1) * 1e9,
    "offset by a bonus": lambda s: s + (~late()) * -1e4 + (torch.arange(S) == 2) * 1e4,
    "fp16's minimum in fp32": lambda s: causally(s + torch.where(late(), 0.0, torch.finfo(torch.half).min)),
    "the minimum, scaled down": lambda s: causally((s + torch.where(late(), 0.0, LOWEST)) * 1e-35),
    "filled": lambda s: s.masked_fill(~(late() & causal()), -1e9),
    "filled, then hidden": lambda s: causally(s.masked_fill(~late(), -1e4)),
    "hidden, then filled": lambda s: causally(s).masked_fill(torch.arange(Q)[:, None] == 1, -1e4),
    "filled twice": lambda s: torch.where(causal(), s.masked_fill(~late(), -1e9), -1e4),
    "filled, then biased": lambda s: s.masked_fill(~(late() & causal()), -1e3) + slope(),
    "filled, then scaled": lambda s: (s + slope()).masked_fill(~causal(), -1e4) * 1e-2,
    "filled above the scores": lambda s: (s - torch.full((S,), 1001.0)).masked_fill(~causal(), -1e3),
    "filled as low as a penalty": lambda s: (s + (~late()) * -1e9).masked_fill(~causal(), -1e9),
    "filled under a negation": lambda s: -(-s).masked_fill(~(late() & causal()), 1e9),
    "filled for each head": lambda s: s.masked_fill(torch.arange(S) >= 3 * torch.arange(H)[:, None, None], -1e9),
    "filled after a cap": lambda s: s.tanh().masked_fill(~(late() & causal()), -1e9),
}


@pytest.mark.parametrize("change", cases(PENALISED, ["added", "filled", "filled twice", "filled as low as a penalty"]))
def test_penalised_keys_count_where_a_query_has_no_better_ones(change):
    # Beside a penalty of 1e4, fp32 holds a score to three places.
    assert_matches(spelt_out(change), *operands(), tolerance=3e-3)


def filled(scores):
    return scores.masked_fill(~(late() & causal()), -1e3)


def with_a_value_bias(q, latent, rope, weight):
    key, value = expand(latent, rope, weight)
    weights = filled(q @ key.mT).softmax(-1).masked_fill(~causal(), 0)
    return weights @ (value + weight[0, : value.shape[-1]] * 9)


def beside_a_sink(scores):
    return torch.cat([scores, (torch.arange(H) - 1001.0)[:, None, None].expand(B, H, Q, 1)], -1).softmax(-1)[..., :-1]


AROUND_A_FILL = {"zeroed again, with a value bias": with_a_value_bias, "a sink": spelt_out(filled, beside_a_sink)}


@pytest.mark.parametrize("function", cases(AROUND_A_FILL, ["a sink"]))
def test_filled_keys_share_the_softmax(function):
    assert_matches(function, *operands(), tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1, 1, 9), (1, 1, 1), (3, 5, 300)])
@pytest.mark.parametrize("settings", [{"dynamic": True}, {"options": {"kernels": "interpret"}}], ids=str)
def test_a_finite_fill_at_other_sizes(sizes, settings):
    def attend(padding, *args):
        def change(scores):
            return (scores + padding * -1e9).masked_fill(~causal(*scores.shape[-2:]), -1e9)

        return spelt_out(change)(*args)

    assert_matches(attend, torch.arange(sizes[2]) < sizes[2] - 2, *operands(*sizes), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_finite_fill_in_half_precision(dtype):
    args = [tensor.to(dtype) for tensor in operands()]
    assert_matches(spelt_out(PENALISED["filled, then hidden"]), *args, tolerance=4 * torch.finfo(dtype).eps)


def test_a_large_term_does_not_round_away_a_bias_that_cancels_the_products():
    def attend(q, latent, rope, weight, bias, penalty):
        return spelt_out(lambda scores: scores + bias + penalty)(q, latent, rope, weight)

    q, latent, rope, weight = (tensor.half() for tensor in operands())
    bias = -(q @ expand(latent, rope, weight)[0].mT * SCALE)
    assert_matches(attend, q, latent, rope, weight, bias, torch.full((S,), 1e4).half(), tolerance=5e-3)


def filled_in_parts(q, latent, rope, weight):
    key, value = expand(latent, rope, weight)
    return (filled(q[..., :NOPE] @ key[..., :NOPE].mT) + q[..., NOPE:] @ rope[:, None].mT).softmax(-1) @ value


def filled_with_a_key_bias(q, latent, rope, weight):
    key, value = split_heads(F.linear(latent, weight, weight[:, 0]), rope)
    return filled(q @ key.mT).softmax(-1) @ value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (filled_in_parts, "mask their sum"),
        (filled_with_a_key_bias, "finite fill"),
        (spelt_out(lambda s: s + (~causal()) * -1e9, lambda s: s.softmax(-1).masked_fill(~causal(), 0)), "zeroed"),
    ],
)
def test_what_a_finite_penalty_rules_out(function, reason):
    assert_declines(function, *operands(), reason=reason)


@pytest.mark.slow
def test_the_sum_of_two_products_may_be_filled():
    def attend(q, latent, rope, weight):
        key, value = expand(latent, rope, weight)
        return filled(q[..., :NOPE] @ key[..., :NOPE].mT + q[..., NOPE:] @ rope[:, None].mT).softmax(-1) @ value

    assert_matches(attend, *operands())


HIDING = {
    "the minimum, by arithmetic": lambda s: s + (1 - causal().float()) * LOWEST,
    "the maximum, subtracted": lambda s: s - (~causal()) * -LOWEST,
    "a penalty that overflows": lambda s: s + (~causal()).half() * -1e9,
    "a finite fill": lambda s: s.masked_fill(~causal(), -1e9),
}


@pytest.mark.parametrize("change", cases(HIDING))
def test_the_op_skips_keys_that_are_hidden_or_filled(change):
    (call,) = assert_matches(spelt_out(change), *operands()).calls(MlaAttention)
    assert call["mask"] is None and call["key_end"] is not None


@pytest.mark.slow
def test_a_selection_made_of_a_penalty_is_a_bias():
    def attend(indices, *args):
        return sdpa(*args, causally(torch.full((B, 1, Q, S), -1e9).scatter(-1, indices, 0.0)))

    picks = torch.full((B, 1, Q, 1), S - 1)
    assert_declines(attend, picks, *operands(), reason="into False or -inf", ops={"mla_attention": 1})


@pytest.mark.slow
@pytest.mark.parametrize("over_latent", [True, False])
def test_a_selection_with_a_finite_fill_stays_sparse(over_latent):
    def attend(indices, q, *stored):
        key, value = expand(*stored) if over_latent else stored
        return causally((q @ key.mT * SCALE).masked_fill(~true_at(indices), -1e9)).softmax(-1) @ value

    q, *stored = operands()
    stored = stored if over_latent else [part.contiguous() for part in expand(*stored)]
    assert_matches(attend, torch.randint(S - 2, S, (B, Q, 2)), q, *stored, ops=SPARSE)


RANKED = {
    "added": lambda s: s + (~late()).float() * -1e4,
    "added by where": lambda s: causally(s + torch.where(late(), 0.0, -1e4)),
    "filled above the scores": lambda s: (s * 1e3).masked_fill(torch.arange(S) == 3, -1e2),
    "filled, then biased": lambda s: s.masked_fill(~late(), -1e4) + torch.arange(S),
    "filled, then hidden": lambda s: (s.masked_fill(~late(), -1e4) - torch.arange(S)).masked_fill(
        slope()[1, 0] < 0.3, LOWEST
    ),
}


@pytest.mark.parametrize("change", cases(RANKED, ["added", "filled, then biased"]))
def test_an_indexer_takes_the_best_of_the_penalised_keys(change):
    assert_matches(lambda *args: change(by_matmul(*args)).topk(K), *indexer_operands(), ops=INDEXER)


@pytest.mark.parametrize(("added", "fill"), [(-math.inf, LOWEST), (LOWEST, -math.inf)])
def test_keys_that_a_bias_and_a_fill_hide_keep_their_order(added, fill):
    def select(bias, hidden, *args):
        return (by_matmul(*args) + bias).masked_fill(hidden, fill).topk(2).indices

    lowest = torch.arange(S) < S - 2
    hidden = lowest if fill < added else torch.arange(S) == S - 2
    bias = torch.where(~hidden & (torch.arange(S) < S - 1), added, 0.0)
    rewritten = assert_matches(select, bias, hidden, *indexer_operands(), ops=INDEXER)
    assert (rewritten(bias, hidden, *indexer_operands()) == torch.tensor([S - 1, S - 2])).all()


def test_scores_that_cancel_are_not_taken_apart():
    def select(*args):
        scores = by_matmul(*args)
        return ((scores - scores) * 1e4 + scores).topk(K)

    assert_declines(select, *indexer_operands(), reason="computed from them")


def test_the_start_of_a_sort_may_be_all_of_it():
    assert_matches(lambda *args: by_matmul(*args).sort(descending=True)[1][..., :S], *indexer_operands(), ops=INDEXER)


@pytest.mark.slow
def test_an_indexer_with_a_finite_fill_serves_any_length():
    def select(hidden, *args):
        return (by_matmul(*args).masked_fill(hidden, -1e4) - torch.arange(len(hidden))).topk(K)

    rewritten = assert_matches(select, ~late(), *indexer_operands(), ops=INDEXER, dynamic=True)
    args = torch.arange(40) > 1, *indexer_operands(40)
    torch.testing.assert_close(rewritten(*args), select(*args))
    assert len(rewritten.graphs) == 1


@pytest.mark.slow
def test_attention_reads_the_penalised_keys_that_an_indexer_fills_up_with():
    def layer(q, keys, weights, *attention):
        return sdpa(*attention, true_at(RANKED["added"](by_matmul(q, keys, weights)).topk(K).indices))

    assert_matches(layer, *indexer_operands(), *operands(), ops=INDEXER | SPARSE)

import math

import pytest
import torch
import torch.nn.functional as F

from latentc.ir import IndexerTopk, KvUpdate, Materialise, RankSelection, SparseAttention
from latentc.testing import Rewritten, check_rewrite
from tests.passes.programs import (
    B,
    H,
    Q,
    S,
    assert_declines,
    assert_matches,
    causal,
    expand,
    operands,
    sdpa,
    split_heads,
)

HEADS, WIDTH, K = 16, 8, 4
LOWEST = torch.finfo(torch.float32).min
INDEXER, SPARSE = {"indexer_topk": 1}, {"sparse_attention": 1}


def indexer_operands(keys=S, queries=Q):
    return torch.randn(B, queries, HEADS, WIDTH), torch.randn(B, keys, WIDTH), torch.randn(B, queries, HEADS)


def by_matmul(q, keys, weights):
    return (weights[:, :, None] @ (q @ keys.mT[:, None] * 0.3).relu()).squeeze(2)


SCORES = {
    "matmul": by_matmul,
    "einsum": lambda q, keys, w: torch.einsum("hsbq,bqh->bqs", torch.einsum("bqhd,bsd->hsbq", q, keys).relu_(), w) * -2,
    "multiply and sum": lambda q, keys, w: (
        (q[:, :, :, None] * keys[:, None, None]).sum(-1).clamp(min=0) * w[..., None]
    ).sum(2),
    "no weights": lambda q, keys, w: F.relu(torch.einsum("bqhd,bsd->bqhs", q, keys)).sum(2),
    "merged rows": lambda q, keys, w: (
        torch.bmm(q.flatten(1, 2), keys.mT).relu().view(B, Q, HEADS, S) * w[..., None]
    ).sum(2),
    "masked": lambda *args: by_matmul(*args).masked_fill(~causal(), -math.inf),
    "biased": lambda *args: by_matmul(*args) + torch.arange(S) * 0.5,
}


@pytest.mark.parametrize("score", SCORES.values(), ids=SCORES)
def test_an_indexer_on_its_own_keeps_the_order_and_values_of_topk(score):
    rewritten = assert_matches(lambda *args: score(*args).topk(K), *indexer_operands(), ops=INDEXER)
    assert rewritten.largest_temporary() < B * Q * HEADS * S * 4


def test_top_k_along_another_axis():
    assert_matches(lambda *args: by_matmul(*args).permute(2, 0, 1).topk(K, 0), *indexer_operands(), ops=INDEXER)


@pytest.mark.parametrize("masking", ["-inf", "-1e9", "an input"])
def test_with_too_few_candidates_indices_that_escape_stay_valid(masking):
    def scores(mask, *args):
        plain = by_matmul(*args)
        return plain + mask if masking == "an input" else plain.masked_fill(~causal(S, S), float(masking))

    args = torch.where(causal(S, S), 0.0, LOWEST), *indexer_operands(queries=S)
    rewritten = Rewritten(lambda *given: scores(*given).topk(K))
    values, indices = rewritten(*args)
    assert rewritten.ops == INDEXER
    torch.testing.assert_close(values, scores(*args).topk(K).values)
    torch.testing.assert_close(values, scores(*args).gather(-1, indices))
    assert (indices.sort().values.diff() > 0).all()


def test_casts_of_bf16_to_fp32_are_looked_through():
    def select(q, keys, weights):
        return by_matmul(q.float(), keys.float(), weights.float()).topk(K)

    rewritten = assert_matches(select, *(tensor.bfloat16() for tensor in indexer_operands()), ops=INDEXER)
    (call,) = rewritten.calls(IndexerTopk)
    assert call["q"].op == call["key_cache"].op == "placeholder"


def products(q, keys):
    return torch.einsum("bqhd,bsd->bqhs", q, keys)


@pytest.mark.parametrize(
    ("select", "reason"),
    [
        (lambda *args: by_matmul(*args).topk(K, largest=False), "smallest"),
        (lambda q, keys, w: (products(q, keys) + 1).relu().sum(2).topk(K), "plain product"),
        (lambda q, keys, w: (products(q, keys) * -1).relu().sum(2).topk(K), "negated"),
        (lambda q, keys, w: (products(q, keys).relu() * products(q, keys.sin())).sum(2).topk(K), "depend on the key"),
        (
            lambda q, keys, w: torch.einsum("bqhd,bshd->bqhs", q, keys[:, :, None] * q[:, :1]).relu().sum(2).topk(K),
            "share their keys",
        ),
        (
            lambda *args: (by_matmul(*args) + (~causal()).half() * torch.finfo(torch.half).min).topk(K),
            "order of their own",
        ),
    ],
)
def test_near_misses_of_an_indexer_decline(select, reason):
    assert_declines(select, *indexer_operands(), reason=reason)


@pytest.mark.parametrize(
    "select",
    [
        pytest.param(lambda q, keys, w: F.linear(q, keys[0]).softmax(-1).topk(K), id="router"),
        pytest.param(lambda q, keys, w: F.linear(q, keys[0]).relu().topk(K), id="sparse activation"),
        pytest.param(lambda q, keys, w: F.linear(F.linear(q, keys[0]).relu(), keys[1].T).topk(K), id="MLP"),
        pytest.param(lambda q, keys, w: F.gelu(products(q, keys)).sum(2).topk(K), id="GELU"),
    ],
)
def test_other_top_ks_are_not_indexers(select):
    assert not check_rewrite(select, *indexer_operands()).ops


def true_at(indices):
    return torch.zeros(B, Q, S, dtype=torch.bool).scatter_(-1, indices, True)[:, None]


def with_a_spare_column(indices):
    wide = torch.zeros(B, Q, S + 1, dtype=torch.bool).scatter(-1, torch.where(indices < 0, S, indices), True)
    return wide[:, None, :, :S]


MASKS = {
    "true at indices": true_at,
    "false at indices": lambda indices: ~torch.ones(B, Q, S, dtype=torch.bool).scatter(-1, indices, False)[:, None],
    "additive": lambda indices: torch.full((B, Q, S), -math.inf).scatter_(-1, indices, 0).unsqueeze(1),
    "spare column last": with_a_spare_column,
    "spare column first": lambda i: torch.zeros(B, 1, Q, S + 1).bool().scatter(3, i[:, None] + 1, True)[..., 1:],
    "counted": lambda i: torch.zeros(B, Q, S).scatter_add(-1, i, torch.ones(i.shape)).bool()[:, None],
    "counted where valid": lambda i: torch.zeros(B, Q, S).int().scatter_add_(-1, i, (i != 7).int())[:, None] > 0,
    "and causal": lambda indices: true_at(indices) & causal(),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_scattered_mask_becomes_indices_and_repeats_count_once(mask):
    indices = torch.tensor([3, 7, 3, 10, 0, 7]).repeat(B, Q, 1).roll(1, 2)
    indices[1, 1] = torch.tensor([9, 8, 1, 1, 1, 2])
    rewritten = assert_matches(lambda i, *args: sdpa(*args, mask(i)), indices, *operands(), ops=SPARSE)
    assert rewritten.calls(SparseAttention)[0]["mask"] is None


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(lambda indices: ~true_at(indices), id="hidden at indices"),
        pytest.param(lambda indices: true_at(indices) | causal(), id="or"),
        pytest.param(lambda i: torch.zeros(B, Q, S).scatter_add(-1, i, i % 3 - 1.0)[:, None] != 0, id="signed counts"),
        pytest.param(lambda i: torch.zeros(B, Q, S).scatter_add(-1, i, torch.ones(i.shape))[:, None] > 1, id="twice"),
        pytest.param(lambda i: torch.zeros(B, 1, Q, S).scatter(3, i[:, None], 2.0), id="a finite bonus"),
        pytest.param(
            lambda i: (
                torch.zeros(B, H, Q, S).bool().scatter(3, (i[:, None] + torch.arange(H)[:, None, None]) % S, True)
            ),
            id="per head",
        ),
    ],
)
def test_other_scattered_masks_stay_dense(mask, request):
    rewritten = check_rewrite(lambda i, *args: sdpa(*args, mask(i)), torch.randint(S, (B, Q, K)), *operands())
    assert rewritten.ops == {"mla_attention": 1}
    selects = request.node.callspec.id not in ("hidden at indices", "a finite bonus")
    assert [declined.what for declined in rewritten.declined] == ["selection"] * selects


def test_keys_and_values_stored_per_head():
    def attend(indices, q, key, value):
        return F.scaled_dot_product_attention(q, key, value, true_at(indices))

    args = torch.randint(S, (B, Q, K)), torch.randn(B, H, Q, 24), torch.randn(B, H, S, 24), torch.randn(B, H, S, 16)
    assert assert_matches(attend, *args, ops=SPARSE).calls(SparseAttention)[0]["value_cache"] is not None


@pytest.mark.parametrize(
    "read", [lambda cache: cache, lambda cache: cache.tanh(), lambda cache: Materialise.overload(cache)]
)
def test_a_cache_of_expanded_keys_is_no_fault_of_the_up_projection(read):
    def attend(indices, keys, values, q, *rest):
        keys[:, :, 1:], values[:, :, 1:] = (part[:, :, 1:] for part in expand(*rest))
        return F.scaled_dot_product_attention(q, read(keys), read(values), true_at(indices))

    args = torch.randint(S, (B, Q, K)), torch.randn(B, H, S, 24), torch.randn(B, H, S, 24), *operands()
    rewritten = check_rewrite(attend, *args)
    assert rewritten.ops["sparse_attention"] == 1 and not rewritten.declined


def test_a_selection_over_a_nonlinear_up_projection_is_lowered_per_head_and_says_so():
    def attend(indices, q, latent, rope, weight):
        return F.scaled_dot_product_attention(q, *split_heads(F.linear(latent, weight).relu(), rope), true_at(indices))

    assert_declines(attend, torch.randint(S, (B, Q, K)), *operands(), reason="relu", ops=SPARSE)


def few_visible():
    return torch.arange(S) <= torch.arange(Q)[:, None] + 1


def both(hide, use=lambda top: top.indices, keep=lambda top: ()):
    def layer(q, keys, weights, *attention):
        top = by_matmul(q, keys, weights).masked_fill(~few_visible(), -math.inf).topk(K)
        return sdpa(*attention, hide(with_a_spare_column(use(top)))), keep(top)

    return layer


def masked_alike(mask):
    return mask & few_visible()


@pytest.mark.parametrize(
    ("layer", "ranked"),
    [
        pytest.param(both(lambda mask: mask, lambda top: top[1].masked_fill(top[0] == -math.inf, -1)), False, id="-1"),
        pytest.param(both(masked_alike, lambda top: top.indices[..., :2]), True, id="the best two"),
        pytest.param(both(masked_alike, keep=lambda top: top.indices[..., 0] + 0), True, id="returned"),
        pytest.param(both(masked_alike, lambda top: top.indices * (torch.arange(K) < 2)), True, id="by place"),
    ],
)
def test_ranking_is_dropped_only_where_nothing_sees_it(layer, ranked):
    rewritten = assert_matches(layer, *indexer_operands(), *operands(), ops=INDEXER | SPARSE)
    assert bool(rewritten.calls(RankSelection)) == ranked


@pytest.mark.parametrize("alike", [True, False])
def test_hidden_keys_among_the_picks_may_be_dropped_only_if_attention_hides_them_too(alike):
    def layer(q, keys, weights, *attention):
        indices = by_matmul(q, keys, weights).masked_fill(~few_visible(), -math.inf).topk(S).indices
        return sdpa(*attention, true_at(indices) & (few_visible() if alike else causal()))

    rewritten = assert_matches(layer, *indexer_operands(), *operands(), ops=INDEXER | SPARSE)
    assert bool(rewritten.calls(RankSelection)) != alike


def test_the_indexer_gets_slots_of_its_own_even_at_the_same_positions():
    def layer(at, new, q, keys, weights, attention_q, latent, *rest):
        keys[:, at] = new[..., :WIDTH]
        latent[:, at] = new
        return sdpa(attention_q, latent, *rest, true_at(by_matmul(q, keys, weights).topk(K).indices))

    args = torch.tensor([1, 2, 3]), torch.randn(B, Q, 32), *indexer_operands(), *operands()
    first, second = assert_matches(layer, *args, ops=INDEXER | SPARSE | {"kv_update": 2}).calls(KvUpdate)
    assert first["slot_mapping"] is not second["slot_mapping"]

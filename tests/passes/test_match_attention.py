import math

import pytest
import torch
import torch.nn.functional as F

from latentc.ir import MlaAttention
from latentc.testing import check_rewrite
from tests.passes.programs import (
    LATENT,
    NOPE,
    ROPE,
    SCALE,
    VALUE,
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
    spelt_out,
    split_heads,
    targets,
)  # fmt: skip


def weights(weight):
    return weight.view(H, NOPE + VALUE, LATENT).split([NOPE, VALUE], 1)


def default_scale(q, latent, rope, weight):
    return F.scaled_dot_product_attention(q, *expand(latent, rope, weight), is_causal=True)


def einsum_in_other_orders(q, latent, rope, weight):
    key_weight, value_weight = weights(weight)
    key = torch.einsum("hdc,bsc->sdhb", key_weight, latent)
    scores = torch.einsum("sdhb,bhqd->sqbh", key, q[..., :NOPE]) + torch.einsum("bhqd,bsd->sqbh", q[..., NOPE:], rope)
    return torch.einsum(
        "bshv,sqbh->vqhb", torch.einsum("bsc,hvc->bshv", latent, value_weight), (scores * SCALE).softmax(0)
    )


def heads_folded_into_the_batch(q, latent, rope, weight):
    key, value = expand(latent, rope, weight)
    scores = torch.bmm((q * SCALE).flatten(0, 1), key.flatten(0, 1).transpose(1, 2))
    return torch.bmm(scores.softmax(-1), value.flatten(0, 1)).view(q.shape[0], H, -1, VALUE)


def multiply_and_sum(q, latent, rope, weight):
    key, value = expand(latent, rope, weight)
    scores = (q[:, :, :, None] * (key / 4)[:, :, None]).sum(-1)
    return (scores.softmax(-1)[..., None] * value[:, :, None]).sum(-2)


def softmin_of_negated_scores(q, latent, rope, weight):
    key, value = expand(latent, rope, weight)
    return F.softmin(-q @ key.mT * SCALE, -1) @ value


def separate_projections_rope_first(q, latent, rope, weight):
    key_weight, value_weight = (part.reshape(-1, LATENT).T.contiguous() for part in weights(weight))
    nope, value = ((latent @ part).unflatten(-1, (H, -1)).transpose(1, 2) for part in (key_weight, value_weight))
    return F.scaled_dot_product_attention(q, torch.cat([rope[:, None].repeat(1, H, 1, 1), nope], -1), value)


def no_rope(q, latent, rope, weight):
    nope, value = F.linear(latent, weight).unflatten(-1, (H, -1)).transpose(1, 2).split([NOPE, VALUE], -1)
    return F.scaled_dot_product_attention(q[..., :NOPE], nope, value)


def already_absorbed(q, latent, rope, weight):
    key_weight, value_weight = weights(weight)
    absorbed = torch.einsum("bhqd,hdc->bqhc", q[..., :NOPE], key_weight)
    scores = torch.einsum("bqhc,bsc->bqhs", absorbed, latent) * SCALE + torch.einsum(
        "bhqd,bsd->bqhs", q[..., NOPE:], rope
    )
    scores += torch.full((Q, S), -math.inf).triu_(S - Q + 1).unsqueeze(1)
    return torch.einsum("bqhc,hvc->bqhv", torch.einsum("bqhs,bsc->bqhc", scores.softmax(-1), latent), value_weight)


def absorbed_over_one_buffer(q, latent, rope, weight):
    rows = (torch.cat([latent, rope], -1) * 1.5).sin()[:, None]
    q = torch.cat([q[..., :NOPE] @ weights(weight)[0], q[..., NOPE:]], -1)
    return (q @ rows.mT).softmax(-1) @ rows[..., :LATENT]


def with_a_sink(q, latent, rope, weight):
    def softmax(scores):
        logits = torch.cat([(weight[:H, :1, None] * 9).expand(B, H, Q, 1), scores], -1)
        return (logits - logits.amax(-1, keepdim=True)).softmax(-1)[..., 1:]

    return spelt_out(softmax=softmax)(q, latent, rope, weight)


SPELLINGS = {
    "sdpa": sdpa,
    "softmax": spelt_out(),
    "masked_fill_": spelt_out(lambda scores: scores.masked_fill_(~causal(), -math.inf)),
    "where": spelt_out(lambda scores: torch.where(causal(), scores, -1e9)),
    "a bias per head": spelt_out(lambda scores: scores + torch.arange(H)[:, None, None] * torch.arange(S) * 0.1),
    "soft cap": spelt_out(lambda scores: (torch.tanh(scores / 1.5) * 1.5).masked_fill(~causal(), -math.inf)),
    "dropout that is off": spelt_out(softmax=lambda scores: F.dropout(scores.softmax(-1), 0.5, training=False)),
} | {
    function.__name__: function
    for function in (
        default_scale, einsum_in_other_orders, heads_folded_into_the_batch, multiply_and_sum,
        separate_projections_rope_first, no_rope, already_absorbed, absorbed_over_one_buffer, with_a_sink,
        softmin_of_negated_scores,
    )
}  # fmt: skip


@pytest.mark.parametrize("function", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings(function):
    rewritten = assert_matches(function, *operands())
    assert not {"softmax", "scaled_dot_product_attention", "linear"} & set(targets(rewritten))


@pytest.mark.parametrize("function", [sdpa, spelt_out(), heads_folded_into_the_batch])
@pytest.mark.parametrize("sizes", [(1, 1, 9), (1, 1, 1), (3, 1, 1), (1, 5, 5)])
def test_axes_of_size_one(function, sizes):
    assert_matches(function, *operands(*sizes))


@pytest.mark.parametrize("function", [sdpa, heads_folded_into_the_batch])
def test_one_dynamic_graph_serves_both_forms(function):
    rewritten = assert_matches(function, *operands(), dynamic=True)
    for sizes in [(3, 2, 300), (5, 290, 290)]:
        args = operands(*sizes)
        torch.testing.assert_close(rewritten(*args), function(*args), atol=1e-4, rtol=1e-4)
    assert len(rewritten.graphs) == 1
    assert rewritten.calls(MlaAttention)[0]["form"] == "auto"


@pytest.mark.parametrize(
    ("queries", "keys", "form"), [(1, 500, "absorbed"), (4, 500, "absorbed"), (300, 300, "expanded")]
)
def test_static_sizes_fix_the_form(queries, keys, form):
    assert assert_matches(sdpa, *operands(1, queries, keys)).calls(MlaAttention)[0]["form"] == form


def test_each_layer_keeps_its_own_scale():
    yarn = 192**-0.5 * (0.1 * 0.707 * math.log(40) + 1) ** 2

    def two_layers(q, *rest):
        return [F.scaled_dot_product_attention(q, *expand(*rest), scale=scale) for scale in (yarn, 0.5)]

    rewritten = assert_matches(two_layers, *operands(), ops={"mla_attention": 2})
    assert [call["scale"] for call in rewritten.calls(MlaAttention)] == pytest.approx([0.11472, 0.5], abs=1e-5)


def test_a_scale_that_changes_is_followed():
    def attend(scale, q, latent, rope, weight):
        key, value = expand(latent, rope, weight)
        return (q @ key.mT * scale).softmax(-1) @ value

    args = operands()
    rewritten = assert_matches(attend, 0.3, *args, dynamic=True)
    torch.testing.assert_close(rewritten(0.7, *args), attend(0.7, *args), atol=1e-4, rtol=1e-4)


def projected_by(project):
    def attend(q, latent, rope, weight):
        return F.scaled_dot_product_attention(q, *split_heads(project(latent, weight), rope))

    return attend


def with_an_adapter(latent, weight):
    return F.linear(latent, weight) + F.linear(F.linear(latent, weight[:4]), weight[:, :4]) * 0.5


AFFINE = {
    "bias": lambda latent, weight: F.linear(latent, weight, weight[:, 0] * 9),
    "a scale for each output": lambda latent, weight: F.linear(latent, weight) * weight[:, 0] * 9,
    "adapter": with_an_adapter,
    "adapter, scaled": lambda latent, weight: with_an_adapter(latent, weight) / weight.norm(dim=1) - weight[:, 1],
}


@pytest.mark.parametrize("project", AFFINE.values(), ids=AFFINE)
@pytest.mark.parametrize("sizes", [(B, Q, S), (1, 1, 1)])
def test_an_affine_up_projection_is_honoured_without_a_copy_of_its_weight(project, sizes):
    args = operands(*sizes)
    assert assert_matches(projected_by(project), *args).largest_temporary() < args[-1].nbytes / 2


def test_an_adapter_below_the_weights_precision_still_counts():
    # Each element of the adapter is 1 / 1024 of the weight's, but the weight cancels on this latent and it does not.
    latent = torch.ones(B, S, LATENT).bfloat16()
    weight = torch.tensor([1.0, -1.0]).repeat(H * (NOPE + VALUE), LATENT // 2).bfloat16()

    def project(latent, weight):
        return F.linear(latent, weight) + F.linear(F.linear(latent, weight[:1].abs()), weight[:, :1] / 1024)

    q, _, rope, _ = (tensor.bfloat16() for tensor in operands())
    rewritten = assert_matches(projected_by(project), q, latent, rope, weight, tolerance=1e-3)
    assert rewritten(q, latent, rope, weight).mean().item() == pytest.approx(LATENT / 1024, rel=0.01)


def test_a_query_that_sees_no_key_gets_no_bias():
    def attend(q, latent, rope, weight):
        visible = torch.arange(S) < torch.arange(Q)[:, None]
        return F.scaled_dot_product_attention(q, *split_heads(AFFINE["bias"](latent, weight), rope), visible)

    assert_matches(attend, *operands())


def key_bias_under_a_cap(q, latent, rope, weight):
    key, value = split_heads(AFFINE["bias"](latent, weight), rope)
    return (q @ key.mT).tanh().softmax(-1) @ value


def values_from_another_latent(q, latent, rope, weight):
    return F.scaled_dot_product_attention(q, expand(latent, rope, weight)[0], expand(latent.flip(1), rope, weight)[1])


def rope_per_head(q, latent, rope, weight):
    key, value = expand(latent, rope, weight)
    return F.scaled_dot_product_attention(q, torch.cat([key[..., :NOPE], key[..., NOPE:].cumsum(1)], -1), value)


def latent_overwritten_after_use(q, latent, rope, weight):
    key, value = expand(latent, rope, weight)
    latent.zero_()
    return F.scaled_dot_product_attention(q, key, value)


def keys_changed_in_place(q, latent, rope, weight):
    key, value = expand(latent, rope, weight)
    key[:, :, 0] = 1.0
    return F.scaled_dot_product_attention(q, key, value)


def query_overwritten_after_use(q, latent, rope, weight):
    key, value = expand(latent, rope, weight)
    scores = q @ key.mT
    q.zero_()
    return scores.softmax(-1) @ value


def weights_returned(q, latent, rope, weight):
    key, value = expand(latent, rope, weight)
    probabilities = (q @ key.mT).softmax(-1)
    return probabilities @ value, probabilities


NEAR_MISSES = {
    "nonlinear": (projected_by(lambda latent, weight: F.linear(latent, weight).relu()), "relu"),
    "key bias under a cap": (key_bias_under_a_cap, "have a bias"),
    "bias by key": (projected_by(lambda x, w: F.linear(x, w) + torch.arange(S)[:, None]), "same for every key"),
    "nonlinear adapter": (
        projected_by(lambda x, w: F.linear(x, w) + F.linear(x[..., :4].relu(), w[:, :4])),
        "projection",
    ),
    "zeroed weights": (spelt_out(softmax=lambda scores: scores.softmax(-1).masked_fill(~causal(), 0)), "zeroed"),
    "scale after the mask": (
        spelt_out(lambda scores: scores.masked_fill(~causal(), -1e9) * torch.arange(H)[:, None, None]),
        "scaled by a tensor",
    ),
    "rounded": (projected_by(lambda latent, weight: F.linear(latent, weight).bfloat16().float()), "rounds"),
    "squared scores": (spelt_out(lambda scores: scores * scores), "not a product"),
    "softmax over queries": (spelt_out(softmax=lambda scores: scores.softmax(-2)), "does not run over the keys"),
    "scaled weights": (spelt_out(softmax=lambda scores: scores.softmax(-1) * torch.arange(S)), "weights are changed"),
    "a finite fill": (spelt_out(lambda scores: scores.masked_fill(~causal(), -2.0)), "not a product"),
    "cap after the mask": (spelt_out(lambda scores: scores.masked_fill(~causal(), -1e9).tanh()), "soft cap"),
    "rope per head": (rope_per_head, "rope key"),
    "latent overwritten": (latent_overwritten_after_use, "changes later"),
    "keys overwritten": (keys_changed_in_place, "keys are not a plain projection"),
    "query overwritten": (query_overwritten_after_use, "not a product"),
    "weights returned": (weights_returned, "used elsewhere"),
}


@pytest.mark.parametrize(("function", "reason"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses_decline(function, reason):
    assert_declines(function, *operands(), reason=reason)


def test_values_from_another_latent_do_not_match():
    assert not check_rewrite(values_from_another_latent, *operands()).ops


def test_dropout_declines():
    def attend(q, *rest):
        return F.scaled_dot_product_attention(q, *expand(*rest), dropout_p=0.5)

    assert_declines(attend, *operands(), reason="dropout", compare=False)


@pytest.mark.parametrize("kind", ["self", "cross", "multi-query", "unprojected"])
def test_ordinary_attention_is_left_alone_without_a_word(kind):
    def attend(x, memory, weight):
        def heads(source, part):
            return F.linear(source, weight[part]).unflatten(-1, (H, -1)).transpose(1, 2)

        source = memory if kind == "cross" else x
        q, key, value = heads(x, 0), heads(source, 1), heads(source, 2)
        if kind == "multi-query":
            key, value = key[:, :1], value[:, :1]
        return F.scaled_dot_product_attention(*((x, x, x) if kind == "unprojected" else (q, key, value)))

    rewritten = check_rewrite(attend, torch.randn(B, S, 32), torch.randn(B, 7, 32), torch.randn(3, 32, 32) / 6)
    assert not rewritten.ops and not rewritten.declined
    assert not targets(rewritten), "the graph must be Dynamo's own"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    function = spelt_out(softmax=lambda scores: scores.softmax(-1, dtype=torch.float32).to(dtype))
    assert_matches(function, *(tensor.to(dtype) for tensor in operands()), tolerance=4 * torch.finfo(dtype).eps)


def test_autocast_reads_an_fp32_cache_in_place():
    with torch.autocast("cpu", torch.bfloat16):
        rewritten = assert_matches(sdpa, *operands(), tolerance=4 * torch.finfo(torch.bfloat16).eps)
    (call,) = rewritten.calls(MlaAttention)
    assert call["latent_cache"].op == "placeholder"
    assert call["q"].meta["val"].dtype == torch.bfloat16
    assert call["q_rope"].meta["val"].shape[-1] == ROPE

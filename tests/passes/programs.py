"""Small hand-written attention programs, in parts that the tests vary."""

import pytest
import torch
import torch.nn.functional as F

from latentc.testing import Rewritten, check_rewrite

B, H, Q, S = 2, 4, 3, 11
LATENT, NOPE, ROPE, VALUE = 32, 16, 8, 24
SCALE = 0.21


def operands(batch=B, queries=Q, keys=S):
    """Queries `[B, H, Q, nope + rope]`, latents `[B, S, latent]`, rope keys `[B, S, rope]` and the up-projection."""
    weight = torch.randn(H * (NOPE + VALUE), LATENT) / LATENT**0.5
    return (
        torch.randn(batch, H, queries, NOPE + ROPE),
        torch.randn(batch, keys, LATENT),
        torch.randn(batch, keys, ROPE),
        weight,
    )


def split_heads(projected, rope):
    nope, value = projected.unflatten(-1, (H, -1)).transpose(1, 2).split([NOPE, VALUE], -1)
    return torch.cat([nope, rope[:, None].expand(-1, H, -1, -1)], -1), value


def expand(latent, rope, weight):
    return split_heads(F.linear(latent, weight), rope)


def sdpa(q, latent, rope, weight, mask=None):
    return F.scaled_dot_product_attention(q, *expand(latent, rope, weight), mask, scale=SCALE)


def spelt_out(change=lambda scores: scores, softmax=lambda scores: scores.softmax(-1)):
    def attend(q, latent, rope, weight):
        key, value = expand(latent, rope, weight)
        return softmax(change(q @ key.mT * SCALE)) @ value

    return attend


def causal(queries=Q, keys=S):
    return torch.arange(keys) <= torch.arange(queries)[:, None] + keys - queries


def assert_matches(function, *args, ops=None, **settings):
    rewritten = check_rewrite(function, *args, **settings)
    assert not rewritten.declined
    assert rewritten.ops == (ops or {"mla_attention": 1})
    return rewritten


def assert_declines(function, *args, reason, ops=None, compare=True):
    if compare:
        rewritten = check_rewrite(function, *args)
    else:
        rewritten = Rewritten(function)
        rewritten(*args)
    assert rewritten.ops == (ops or {})
    (declined,) = rewritten.declined
    assert reason in declined.reason
    assert "/tests/passes/" in declined.source


def cases(named, quick=()):
    """Parameters for `pytest.mark.parametrize`. Only those named in `quick` are not marked `slow`."""
    assert set(quick) <= set(named)
    return [
        pytest.param(case, id=name, marks=() if name in quick else pytest.mark.slow) for name, case in named.items()
    ]


def targets(rewritten):
    """The names of the ops in the last graph."""
    return [str(node.target).split(".")[1] for node in rewritten.graphs[-1].nodes if hasattr(node.target, "namespace")]

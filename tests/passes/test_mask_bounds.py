import math

import pytest
import torch

from latentc.ir import MlaAttention
from latentc.testing import Rewritten
from tests.passes.programs import B, H, Q, S, assert_matches, causal, operands, sdpa, targets

LOWEST = torch.finfo(torch.float32).min


def key():
    return torch.arange(S)


def position(length):
    return torch.arange(Q)[:, None] + length


def packed(length):
    segment = (key() % length == 0).cumsum(0)[None]
    return (segment[:, -Q:, None] == segment[:, None])[:, None] & causal()


def packed_by_indexing(length):
    segment = (key() % length == 0).expand(B, S).cumsum(1)
    batch = torch.arange(B)[:, None, None, None]
    return segment[batch, position(S - Q)] == segment[batch, key()]


RANGES = {
    "causal from a counter": lambda length: key() <= position(length),
    "reversed and negated": lambda length: ~(position(length) < key()),
    "sliding window": lambda length: (position(length) - key() < 4) & (key() - 1 < position(length)),
    "hidden either way": lambda length: ~((key() < length - 2) | (key() >= position(length))),
    "additive": lambda length: torch.where(key() > position(length), LOWEST, 0.0),
    "tril": lambda length: torch.ones(Q, S, dtype=torch.bool).tril(S - Q),
    "triu of -inf": lambda length: torch.full((S, S), -math.inf).triu(1)[-Q:],
    "a length per sequence": lambda length: key() < (length + torch.arange(B))[:, None, None, None],
    "packed sequences": packed,
    "packed sequences, by indexing": packed_by_indexing,
}


@pytest.mark.parametrize("build", RANGES.values(), ids=RANGES)
def test_a_mask_built_from_comparisons_becomes_bounds_alone(build):
    rewritten = assert_matches(lambda length, *args: sdpa(*args, build(length)), torch.tensor(5), *operands())
    (call,) = rewritten.calls(MlaAttention)
    assert call["mask"] is None and call["key_end"] is not None


def test_padding_keeps_only_a_mask_over_keys():
    def attend(padding, *args):
        return sdpa(*args, causal() & padding[:, None, None])

    padding = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 1, 1, 1], [1] * S]).bool()
    (call,) = assert_matches(attend, padding, *operands()).calls(MlaAttention)
    assert call["mask"].meta["val"].shape == (B, 1, 1, S)


@pytest.mark.parametrize(
    "build",
    [lambda: key() * 2 <= position(9), lambda: key() != position(2), lambda: (key() < 2) | (key() > position(3))],
)
def test_other_conditions_stay_a_mask(build):
    (call,) = assert_matches(lambda *args: sdpa(*args, build()), *operands()).calls(MlaAttention)
    assert call["mask"] is not None


@pytest.mark.parametrize("heads", [1, H])
@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_that_is_an_input_proves_nothing(additive, heads):
    def given(visible, bias=0.0):
        visible = visible.expand(B, heads, Q, S).contiguous()
        return torch.where(visible, bias, LOWEST) if additive else visible

    args = operands()
    rewritten = assert_matches(sdpa, *args, given(causal()))
    holes = (torch.rand(B, heads, Q, S) > 0.5) | (key() == 4)
    for mask in (given(holes), given(key() >= 0), given(key() > 3), given(causal(), torch.randn(S))):
        torch.testing.assert_close(rewritten(*args, mask), sdpa(*args, mask), atol=1e-4, rtol=1e-4)
    assert len(rewritten.graphs) == 1


def test_work_follows_the_live_keys():
    q, latent, rope, weight = operands()
    mask = ((key() >= 2) & (key() < 7)).expand(Q, S).contiguous()
    want = sdpa(q, latent, rope, weight, mask)
    latent[:, :2] = latent[:, 7:] = rope[:, 7:] = math.nan
    torch.testing.assert_close(Rewritten(sdpa)(q, latent, rope, weight, mask), want, atol=1e-4, rtol=1e-4)


def test_a_query_that_sees_nothing_gives_zeros():
    mask = torch.where(causal() & (torch.arange(Q) > 0)[:, None], 0.0, LOWEST)
    out = Rewritten(sdpa)(*operands(), mask)
    assert not out[:, :, 0].any() and out[:, :, 1:].all()


def test_layers_share_one_reduction():
    def three_layers(q, latent, rope, weight, mask):
        return [sdpa(q + layer, latent, rope, weight, mask[..., :S]) for layer in range(3)]

    rewritten = assert_matches(three_layers, *operands(), causal().clone(), ops={"mla_attention": 3})
    assert targets(rewritten).count("amax") == 1
    assert len({call["key_end"] for call in rewritten.calls(MlaAttention)}) == 1


def test_a_mask_changed_between_layers_is_reduced_again():
    def two_layers(q, latent, rope, weight, mask):
        first = sdpa(q, latent, rope, weight, mask)
        mask[:, :4] = False
        return first, sdpa(q, latent, rope, weight, mask)

    assert_matches(two_layers, *operands(), causal().clone(), ops={"mla_attention": 2})


@pytest.mark.parametrize("kind", ["additive input", "padding", "packed"])
def test_no_length_is_guarded(kind):
    def attend(given, *args):
        if kind == "packed":
            segment = (~given[:, 0, 0]).cumsum(-1)
            given = (segment[:, -args[0].shape[2] :, None] == segment[:, None])[:, None]
        return sdpa(*args, given)

    rewritten = Rewritten(attend, dynamic=True)
    for batch, queries, keys in [(2, 3, 11), (5, 7, 40)]:
        visible = torch.rand(batch, 1, queries if kind == "additive input" else 1, keys) > 0.2
        args = (
            torch.where(visible, 0.0, LOWEST) if kind == "additive input" else visible,
            *operands(batch, queries, keys),
        )
        torch.testing.assert_close(rewritten(*args), attend(*args), atol=1e-4, rtol=1e-4)
    assert [report.ops for report in rewritten.reports] == [{"mla_attention": 1}]

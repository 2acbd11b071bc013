import pytest
import torch

from latentc.ir import CacheSlots, KvUpdate, MlaAttention
from latentc.testing import Rewritten
from tests.passes.programs import LATENT, ROPE, B, Q, S, assert_declines, assert_matches, operands, sdpa, targets

ONE_LAYER = {"kv_update": 1, "mla_attention": 1}


def index_copy(cache, rows, at):
    cache.index_copy_(1, at, rows)


def index_put(cache, rows, at):
    cache[:, at] = rows


def from_the_end(cache, rows, at):
    cache[:, at - S] = rows


def per_sequence(cache, rows, at):
    batch = torch.arange(B)[:, None]
    cache[batch, at + batch] = rows


def shuffled_sequences(cache, rows, at):
    cache[1 - torch.arange(B)[:, None], at] = rows


def flat_slots(cache, rows, at):
    cache.view(B * S, -1)[(at + S * torch.arange(B)[:, None]).flatten()] = rows.flatten(0, 1)


def scatter(cache, rows, at):
    cache.scatter_(1, at[None, :, None].expand_as(rows), rows)


def by_slice(cache, rows, at):
    cache[:B, 4 : 4 + Q] = rows


def one_token(cache, rows, at):
    cache[:, 5] = rows[:, 0]


def through_a_transpose(cache, rows, at):
    cache.transpose(0, 1).index_copy_(0, at, rows.transpose(0, 1))


def layer(write):
    def step(q, latent, rope, weight, new, at):
        write(latent, new[..., :LATENT], at)
        write(rope, new[..., LATENT:], at)
        return sdpa(q, latent, rope, weight)

    return step


def arguments():
    return *operands(), torch.randn(B, Q, LATENT + ROPE), torch.tensor([6, 2, 8])


@pytest.mark.parametrize(
    "write",
    [
        index_copy, index_put, from_the_end, per_sequence, shuffled_sequences, flat_slots, scatter, by_slice,
        one_token, through_a_transpose,
    ],
)  # fmt: skip
def test_writes_become_one_update(write):
    rewritten = assert_matches(layer(write), *arguments(), ops=ONE_LAYER)
    assert not any(name.endswith("_") for name in targets(rewritten))
    (update,), (attention,) = rewritten.calls(KvUpdate), rewritten.calls(MlaAttention)
    assert update["slot_mapping"] not in attention.values()
    assert rewritten.largest_temporary() < B * S * LATENT * 4


def test_one_buffer():
    def step(q, cache, weight, new, at):
        cache[:, at] = new
        return sdpa(q, *cache.split([LATENT, ROPE], -1), weight)

    q, latent, rope, weight, new, at = arguments()
    assert_matches(step, q, torch.cat([latent, rope], -1), weight, new, at, ops=ONE_LAYER)


def test_a_read_between_the_two_writes_keeps_them_apart():
    def step(q, latent, rope, weight, new, at):
        latent[:, at] = new[..., :LATENT]
        seen = latent.sum()
        rope[:, at] = new[..., LATENT:]
        return sdpa(q, latent, rope, weight), seen

    assert_matches(step, *arguments(), ops={"kv_update": 2, "mla_attention": 1})


def test_a_write_after_the_read_stays_after_it():
    def step(q, latent, rope, weight, new, at):
        out = sdpa(q, latent, rope, weight)
        latent[:, at] = new[..., :LATENT]
        return out

    assert_matches(step, *arguments(), ops=ONE_LAYER)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda cache, rows, at: cache.index_add_(1, at, rows), "not a plain copy"),
        (lambda cache, rows, at: cache.index_put_((torch.arange(B)[:, None], at), rows, True), "accumulates"),
        (
            lambda cache, rows, at: cache.scatter_(1, (at[:, None] + torch.arange(LATENT)).expand_as(rows) % S, rows),
            "differs within a row",
        ),
    ],
)
def test_other_writes_stay(write, reason):
    def step(q, latent, rope, weight, new, at):
        write(latent, new[..., :LATENT], at)
        return sdpa(q, latent, rope, weight)

    assert_declines(step, *arguments(), reason=reason, ops={"mla_attention": 1})


def counted_layers(q, weight, new, *state):
    outs = []
    for latent, rope, counter in zip(state[::3], state[1::3], state[2::3], strict=True):
        at = torch.arange(Q) + counter
        counter.add_(Q)
        outs.append(layer(index_copy)(q, latent, rope, weight, new, at))
    return outs


def counted_arguments(*lengths):
    q, _, _, weight, new, _ = arguments()
    return q, weight, new, *(item for length in lengths for item in (*operands()[1:3], torch.tensor(length)))


def test_slots_are_computed_once_for_layers_whose_counters_differ():
    rewritten = assert_matches(counted_layers, *counted_arguments(0, 5, 2), ops={"kv_update": 3, "mla_attention": 3})
    (slots,) = rewritten.calls(CacheSlots)
    assert len(slots["offsets"]) == 3


def test_a_counter_that_two_layers_advance_is_read_twice():
    def shared_counter(q, weight, new, *state):
        return counted_layers(q, weight, new, *state[:5], state[2])

    rewritten = assert_matches(shared_counter, *counted_arguments(1, 0), ops={"kv_update": 2, "mla_attention": 2})
    assert len(rewritten.calls(CacheSlots)) == 2


def test_a_full_cache_is_an_error_that_changes_nothing():
    args = counted_arguments(2, S - 2)
    before = [tensor.clone() for tensor in args]
    with pytest.raises(ValueError, match=f"position {S} is out of bounds for a cache of {S} tokens"):
        Rewritten(counted_layers)(*args)
    torch.testing.assert_close(list(args), before, atol=0, rtol=0)


@pytest.mark.parametrize("write", [index_copy, index_put, scatter])
def test_no_length_is_guarded(write):
    rewritten = Rewritten(layer(write), dynamic=True)
    for batch, tokens, keys in [(2, 3, 11), (5, 7, 40)]:
        args = *operands(batch, tokens, keys), torch.randn(batch, tokens, LATENT + ROPE), torch.arange(tokens) + 2
        want = layer(write)(*(tensor.clone() for tensor in args))
        torch.testing.assert_close(rewritten(*args), want, atol=1e-4, rtol=1e-4)
    assert [report.ops for report in rewritten.reports] == [ONE_LAYER]

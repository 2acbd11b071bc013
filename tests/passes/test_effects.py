"""Writes, shared memory, random numbers and gradients come through the passes as eager has them."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import latentc
from latentc.passes import effects
from latentc.testing import Rewritten, check_rewrite
from tests.passes.programs import LATENT, ROPE, VALUE, B, H, Q, S, assert_matches, expand, operands, sdpa

aten = torch.ops.aten
slow = pytest.mark.slow

# Neither schema tells what the op does.
LIBRARY = torch.library.Library("secretive", "FRAGMENT")
for name, run in {"double": lambda x: x.mul_(2).sum(), "same": lambda x: x}.items():
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, run, "CPU")
torch.library.register_fake("secretive::double", lambda x: x.new_empty(()), lib=LIBRARY)
torch.library.register_fake("secretive::same", torch.empty_like, lib=LIBRARY)


def cases(*quick, tail=()):
    return [pytest.param(case, id=case.__name__, marks=[slow] * (case in tail)) for case in (*quick, *tail)]


def transposed_in_place(x):
    doubled = x * 2
    left, right = doubled.view(4, 4), doubled.view(4, 4)
    left.t_()
    return left @ right


def reshaped_in_place(x):
    doubled = x * 2
    one, other, third = doubled[:], doubled[:], doubled[:]
    one.unsqueeze_(0).transpose_(0, 1).swapaxes_(0, 1).squeeze_(0)
    other.as_strided_((2, 2), (1, 2))
    return one + 1, other + 1, third + 1


def given_other_memory(x):
    one, other, source = x * 2, x * 2, x * 3
    one.set_(source)
    one.add_(1)
    return one + other + source


def statistics_updated(x):
    mean, variance = x[:4], x[4:8].abs()
    before = mean * 2
    F.batch_norm(x.view(4, 4) + 1, mean, variance, training=True)
    F.instance_norm(x.view(1, 4, 4) + 1, mean, variance)
    return before + mean * 2, variance


def written_through_dropout(x):
    doubled = x * 2
    F.dropout(doubled, training=False).add_(1)
    return doubled + 1


def written_through_data(x):
    doubled = x * 2
    doubled.data.add_(1)
    return doubled + x * 2


def written_under_vmap(x):
    doubled = x * 2
    torch.vmap(lambda row: row.view(4))(doubled.view(4, 4)).add_(1)
    return doubled + 1


def written_in_secret(x):
    doubled = x * 2
    torch.ops.secretive.double(doubled)
    return doubled + x * 2


def written_through_a_secret_alias(x):
    alias = torch.ops.secretive.same(x)
    before = x + 1
    alias.mul_(2)
    return before * (x + 1)


def copy_of_a_slice_written(x):
    part = (x * 2).view(4, 4)[:, :2].add_(1)
    part.contiguous().zero_()
    return part + 1


def reached_beyond_a_view(x):
    return (x * 2)[:4].add_(1).as_strided((8,), (1,)) + 1


def equal_results(x):
    return x * 2, (x * 2)[1:], x.clone(), x.clone().view(4, 4), x.contiguous()


def random_numbers(x):
    torch.rand_like(x)
    F.dropout(x)
    return torch.rand_like(x) - torch.rand_like(x), F.rrelu(x, training=True) - F.rrelu(x, training=True)


@pytest.mark.parametrize(
    "neighbour",
    cases(
        transposed_in_place, statistics_updated, written_in_secret, written_through_a_secret_alias,
        tail=(
            reshaped_in_place, given_other_memory, written_through_dropout, written_through_data, written_under_vmap,
            copy_of_a_slice_written, reached_beyond_a_view, equal_results, random_numbers,
        ),
    ),
)  # fmt: skip
def test_effects_beside_an_attention(neighbour):
    assert_matches(lambda x, *rest: (neighbour(x), sdpa(*rest)), torch.randn(16), *operands())


def test_every_write_that_torch_knows_to_be_undeclared_is_seen():
    graph = torch.fx.Graph()
    tensor = graph.placeholder("tensor")
    schemas = [s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::") and not s.is_mutable]
    secretive = [schema for schema in schemas if torch._C._SchemaInfo(schema).is_mutable()]
    assert len(secretive) > 3
    for schema in secretive:
        op = getattr(getattr(aten, schema.name.removeprefix("aten::")), schema.overload_name or "default")
        call = graph.call_function(op, (), {a.name: tensor if "Tensor" in str(a.type) else 1 for a in schema.arguments})
        assert effects.written_by(call) and not effects.is_pure(call), schema


@slow
def test_an_input_transposed_in_place_leaves_the_graph_to_inductor():
    rewritten = check_rewrite(lambda x, *rest: (aten.t_(x) + 1, sdpa(*rest)), torch.randn(4, 4), *operands())
    (declined,) = rewritten.declined
    assert "t_ changes the shape or the memory of an input" in declined.reason


def through_an_alias(latent, alias):
    alias.mul_(2)


def by_batch_norm(latent, alias):
    F.batch_norm(torch.ones(2, LATENT), latent[0, 0], latent[0, 1], training=True)


def in_secret(latent, alias):
    torch.ops.secretive.double(latent)


@pytest.mark.parametrize("write", cases(through_an_alias, tail=(by_batch_norm, in_secret)))
def test_a_latent_written_after_its_projection_is_not_read_again(write):
    def layer(q, latent, rope, weight, alias):
        key, value = expand(latent, rope, weight)
        write(latent, alias)
        return F.scaled_dot_product_attention(q, key, value)

    args = operands()
    assert not check_rewrite(layer, *args, args[1][:, 2:]).ops


def test_a_write_to_one_attentions_result_is_seen_by_the_next():
    def layers(q, latent, rope, weight):
        rows = sdpa(q, latent, rope, weight).transpose(1, 2)[:, :, 0]
        key, value = expand(rows, rope[:, :Q], weight[:, :VALUE])
        rows[:, 0].zero_()
        return F.scaled_dot_product_attention(q, key, value)

    assert check_rewrite(layers, *operands()).ops == {"mla_attention": 1}


def test_a_cache_shifted_through_a_clone_keeps_the_clone():
    def layer(q, cache, rope, weight):
        cache[:, 1:] = cache[:, :-1].clone()
        return sdpa(q, cache, rope, weight)

    ops = {"kv_update": 1, "mla_attention": 1}
    assert assert_matches(layer, *operands(), ops=ops).aten_ops["clone"] == 1


@pytest.mark.parametrize("between", [torch.sum, pytest.param(torch.zero_, marks=slow)])
def test_a_second_input_over_a_cache_keeps_its_two_writes_apart(between):
    def layer(q, cache, ropes, weight, view, new, at):
        cache.index_copy_(1, at, new[..., :LATENT])
        seen = between(view) + 1
        ropes.index_copy_(1, at, new[..., LATENT:])
        return sdpa(q, cache, ropes, weight), seen

    args = operands()
    rewritten = check_rewrite(layer, *args, args[1][..., :4], torch.randn(B, 1, LATENT + ROPE), torch.tensor([3]))
    assert rewritten.ops == {"kv_update": 2, "mla_attention": 1}


@pytest.mark.smoke
@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=slow)])
def test_inputs_that_come_to_share_memory_compile_again(inductor):
    def layer(q, cache, rope, weight, rows):
        key, value = expand(cache, rope, weight)
        rows.mul_(2)
        return F.scaled_dot_product_attention(q, key, value), sdpa(q, cache, rope, weight)

    compiled = torch.compile(layer, backend="latentc") if inductor else Rewritten(layer)
    with latentc.record() as reports, warnings.catch_warnings(action="ignore", category=latentc.DeclinedWarning):
        for shared in (False, False, True, False):
            args, copies = [], operands()
            for _ in range(2):
                q, cache, *rest = (tensor.clone() for tensor in copies)
                args.append((q, cache, *rest, (cache if shared else cache.clone())[:, :2]))
            torch.testing.assert_close(compiled(*args[0]), layer(*args[1]), atol=1e-4, rtol=1e-4)
    assert [report.ops["mla_attention"] for report in (reports if inductor else compiled.reports)] == [2, 1]


@slow
def test_a_counter_that_is_read_through_a_second_input_advances_in_time():
    def layer(one, other, view, *rest):
        one.add_(1)
        other.add_(1)
        return view * 2, sdpa(*rest)

    counters = torch.tensor([4, 5])
    assert_matches(layer, counters[0], torch.tensor(0), counters, *operands())


def added(residual, out):
    residual.add_(out)


def assigned(residual, out):
    residual[:, 1:] = out[:, 1:]


@pytest.mark.parametrize("store", cases(added, tail=(assigned,)))
def test_a_gradient_leaves_through_a_written_input(store, inductor_settings):
    def layer(residual, *rest):
        store(residual, sdpa(*rest))

    *rest, weight = operands()
    gradients = []
    with torch.enable_grad(), pytest.warns(latentc.DeclinedWarning, match="needs gradients"):
        for call in (torch.compile(layer, backend="latentc"), layer):
            residual = torch.zeros(B, H, Q, VALUE)
            call(residual, *rest, weight.requires_grad_())
            gradients += torch.autograd.grad(residual.square().sum(), weight)
    torch.testing.assert_close(*gradients)


@slow
def test_an_input_with_a_history_may_be_written_without_gradients():
    with torch.enable_grad():
        residual = torch.zeros(B, H, Q, VALUE, requires_grad=True) * 2
    rewritten = Rewritten(lambda residual, *rest: added(residual, sdpa(*rest)))
    rewritten(residual, *operands())
    assert rewritten.ops == {"mla_attention": 1} and residual.any()


@slow
def test_a_chain_of_writes_in_place_is_evaluated_once_a_link(monkeypatch):
    def chain(x):
        x = x * 2
        for _ in range(40):
            x += 1
        return x.softmax(-1)

    evaluate, evaluations = latentc.passes.builder.Builder._evaluate, []
    monkeypatch.setattr(latentc.passes.builder.Builder, "_evaluate", lambda *a: evaluations.append(1) or evaluate(*a))
    check_rewrite(chain, torch.randn(S))
    assert 40 <= len(evaluations) <= 80

"""The `compare` option passes right rewrites, and names the place and the pass of a wrong one."""

import pytest
import torch
import torch.nn.functional as F

import latentc
from latentc.ir import IndexerTopk, KvUpdate, MlaAttention
from latentc.ir.op import named_arguments
from latentc.ir.verifier import nodes_of
from latentc.passes.graph import op_name
from latentc.testing import Rewritten, check_rewrite
from tests import families
from tests.models.stepping import compare_steps, new_cache
from tests.passes.programs import LATENT, B, Q, S, operands, sdpa
from tests.runtime.helpers import model_of, needs_latent

COMPARE = {"compare": True}
BF16 = torch.bfloat16
slow = pytest.mark.slow


def spoiling(kind, name, change, which=slice(None)):
    """The passes, with one that changes an argument of these ops."""

    def spoil(graph, context):
        for node in nodes_of(graph, kind)[which]:
            given = named_arguments(node)
            with graph.inserting_before(node):
                node.args, node.kwargs = (), given | {name: change(given[name], graph)}

    return latentc.with_pass(spoil, before="share_metadata")


def calling(function, *more):
    def change(node, graph):
        changed = graph.call_function(function, (node, *more))
        changed.meta.update(node.meta)
        return changed

    return change


def without(name):
    def forget(graph, context):
        for node in [node for node in graph.nodes if op_name(node) == name]:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)

    return latentc.with_pass(forget, before="match_attention")


def step(q, cache, rope, weight, new, count):
    cache.index_copy_(1, count[None], new)
    count.add_(1)
    return sdpa(q, cache, rope, weight)


def step_operands():
    return *operands(), torch.randn(B, 1, LATENT), torch.tensor(4)


def test_the_callers_tensors_are_written_once_even_if_they_overlap():
    def layer(q, cache, rope, weight, new, count, view):
        return step(q, cache, rope, weight, new, count), view.sum(1)

    args = step_operands()
    assert check_rewrite(layer, *args, args[1][..., :4], options=COMPARE).ops["kv_update"] == 1


def test_a_wrong_rewrite_is_named_and_disabling_it_helps(inductor_settings):
    options = COMPARE | {"passes": spoiling(MlaAttention, "scale", lambda scale, _: scale * 1.1)}
    message = r"differs from the original, in result 0: .*mla_attention \(at \S*programs.py:\d+\).*disable.*: .*spoil"
    args = operands()
    with pytest.raises(latentc.MismatchError, match=message):
        torch.compile(sdpa, backend="latentc", options=options)(*args)
    mended = torch.compile(sdpa, backend="latentc", options=options | {"disable": ["spoil"]})
    torch.testing.assert_close(mended(*args), sdpa(*args), atol=1e-4, rtol=0)


def test_a_wrong_write_is_caught_and_the_cache_is_left_as_eager_leaves_it():
    def write_last(q, cache, rope, weight, new, count):
        out = sdpa(q, cache, rope, weight)
        cache.index_copy_(1, count[None], new)
        return out

    args = step_operands()
    eagers = [tensor.clone() for tensor in args]
    write_last(*eagers)
    passes = spoiling(KvUpdate, "latent", calling(torch.ops.aten.neg.default))
    with pytest.raises(latentc.MismatchError, match=r"what it writes to \w*cache.*kv_update.*spoil"):
        Rewritten(write_last, passes, options=COMPARE)(*args)
    torch.testing.assert_close(list(args), eagers, atol=0, rtol=0)


def test_a_lost_write_is_caught():
    with pytest.raises(latentc.MismatchError, match=r"what it writes to \w*count.*4 rather than 5.*add_.*: forget$"):
        Rewritten(step, without("add_"), options=COMPARE)(*step_operands())


def test_random_numbers_are_drawn_as_without_the_option():
    def noisy(*args):
        return F.dropout(sdpa(*args), 0.5) + torch.rand(())

    args, outcomes = operands(), []
    for call in (Rewritten(noisy, options=COMPARE), noisy):
        torch.manual_seed(1)
        outcomes.append((call(*args), call(*args), torch.rand(())))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=0)


def test_a_lost_draw_is_caught():
    def drawing(*args):
        torch.rand_like(args[0])
        return sdpa(*args)

    with pytest.raises(latentc.MismatchError, match="the random state"):
        Rewritten(drawing, without("rand_like"), options=COMPARE)(*operands())


CALLS = []


@torch.library.custom_op("elsewhere::tally", mutates_args=("total",))
def tally(total: torch.Tensor, out: torch.Tensor) -> None:
    CALLS.append(total.add_(out.sum()))


def test_a_custom_op_runs_once_and_its_arguments_are_compared():
    def layer(total, *args):
        tally(total, sdpa(*args))
        return total * 2

    CALLS.clear()
    total, args = torch.zeros(()), operands()
    torch.testing.assert_close(Rewritten(layer, options=COMPARE)(total, *args), 2 * sdpa(*args).sum())
    assert len(CALLS) == 1
    with pytest.raises(latentc.MismatchError, match=r"an argument of elsewhere\.tally"):
        Rewritten(layer, spoiling(MlaAttention, "scale", lambda *_: 1.0), options=COMPARE)(total, *args)


def indexed(q, latent, rope, weight, index_q, index_key):
    """Its rows are queries first, unlike the op's."""
    picks = torch.einsum("qbhd,bsd->qbhs", index_q, index_key).relu().sum(2).topk(4).indices
    mask = torch.zeros(Q, B, S, dtype=torch.bool).scatter(-1, picks, True)
    return sdpa(q, latent, rope, weight, mask.transpose(0, 1)[:, None]), picks


def test_keys_that_tie_may_be_picked_either_way():
    args = *operands(), torch.randint(-1, 2, (Q, B, 2, 2)).float(), torch.randint(-1, 2, (B, S, 2)).float()
    compiled = Rewritten(indexed, options=COMPARE)
    assert not torch.allclose(compiled(*args)[0], indexed(*args)[0], atol=0.1), "no tie fell differently"
    assert compiled.ops["indexer_topk"] == 1


def test_keys_that_do_not_tie_may_not():
    args = *operands(), torch.randn(Q, B, 16, 8), torch.randn(B, S, 8)
    with pytest.raises(latentc.MismatchError, match="spoil"):
        Rewritten(indexed, spoiling(IndexerTopk, "q", calling(torch.ops.aten.neg.default)), options=COMPARE)(*args)


@slow
@pytest.mark.models
def test_in_a_model_the_layer_of_a_wrong_rewrite_is_named():
    model = families.build("minicpm3", num_hidden_layers=3)
    compiled = Rewritten(
        model, spoiling(MlaAttention, "scale", lambda scale, _: 2 * scale, slice(1, 2)), options=COMPARE
    )
    with pytest.raises(latentc.MismatchError, match=r"after mla_attention \(model.layers.1.self_attn at .*spoil"):
        compare_steps(model, compiled, "static", [9, 10], eager_until=9)


@pytest.mark.models
@pytest.mark.parametrize(
    ("family", "attention", "dtype", "device"),
    [
        pytest.param("deepseek_v32", "eager", BF16, "cpu", marks=slow),
        pytest.param("deepseek_v3", "sdpa", BF16, "cpu", marks=slow),
        pytest.param("deepseek_v2", "eager", torch.float16, "cpu", marks=slow),
        pytest.param("hy_v4", "eager", torch.float32, "cpu", marks=slow),
        pytest.param("deepseek_v32", "sdpa", BF16, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_stock_models_pass_with_padding_and_in_16_bits(family, attention, dtype, device):
    model = families.build(family, attention, dtype, device)
    (ids, mask), outcomes = families.prompt(2, 48, left_pad=3, device=device), []
    for options in (COMPARE, {}):
        compiled, cache = Rewritten(model, options=options), families.cache_argument(model, new_cache("static", model))
        outcomes.append(
            [compiled(part.contiguous(), attention_mask=mask, **cache).logits for part in ids[:, :41].split(40, 1)]
        )
    assert compiled.ops["kv_update"]
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)


@slow
@needs_latent
@pytest.mark.parametrize("fp8", [False, True])
def test_a_paged_cache_advances_once(fp8):
    model, ids = model_of("deepseek_v32", num_hidden_layers=1), families.prompt(2, 20)[0]
    compiled = Rewritten(model, options=COMPARE)
    ours, eagers = (
        latentc.PagedCache(model, 128, 32, page_size=8, fp8_attention=fp8, fp8_indexer=fp8) for _ in range(2)
    )
    for part in ids.split(18, 1):
        got, want = (
            call(part, **families.cache_argument(model, c)).logits for call, c in ((compiled, ours), (model, eagers))
        )
        torch.testing.assert_close(got, want, atol=0.05 if fp8 else 1e-3, rtol=0)
    assert list(ours.lengths.values()) == [20, 20] and compiled.ops["sparse_attention"] == 1

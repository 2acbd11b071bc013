"""The `compare` option passes right kernels, and names the first wrong one."""

import dataclasses

import pytest
import torch

import latentc
from latentc.ir import IndexerTopk, KvUpdate, MlaAttention, formats
from latentc.lowering.comparison import difference, written_rows
from latentc.lowering.dispatch import LOWERINGS
from latentc.testing import Rewritten
from tests import families
from tests.cases import Runner, attention_case, indexer_case
from tests.models.stepping import compare_steps

BF16 = torch.bfloat16


def write(cache_format=formats.PLAIN, slots=(5, -1, 17), **more):
    if cache_format == formats.PLAIN:
        caches = torch.full((2, 16, 40), torch.nan).split([32, 8], -1)
    else:
        caches = formats.split_fp8_rows(torch.full((2, 16, 52), 255, dtype=torch.uint8), 32)
    return KvUpdate(
        latent_cache=caches[0], rope_cache=caches[1], latent=torch.randn(3, 32), rope=torch.randn(3, 8),
        slot_mapping=torch.tensor(slots), cache_format=cache_format, **more,
    )  # fmt: skip


def attention(**settings):
    return attention_case(lengths=(37, 0, 5), oracle=False, **settings)[0]


def indexer(**settings):
    return indexer_case(lengths=(37, 5), **settings)[0]


def compared(op, kernels="interpret"):
    return Runner(kernels)(dataclasses.replace(op, compare_as="the test"))


def spoil(monkeypatch, kind, fault):
    """Lets `fault` change the op's caches or results after its kernels have run."""

    def lower(op, launcher, right=LOWERINGS[kind]):
        results = right(op, launcher)
        fault(op, results)
        return results

    monkeypatch.setitem(LOWERINGS, kind, lower)


RIGHT = {
    "write": write,
    "8-bit write": lambda: write(formats.FP8_ROW),
    "repeated slots": lambda: write(slots=(5, 5, 17), allow_repeats=True),
    "bf16 attention": lambda: attention(dtype=BF16, projected=(16, 24), sinks=True),
    "bf16 sparse attention": lambda: attention(dtype=BF16, projected=(16, 24), selected=8, form="expanded"),
    "indexer": lambda: indexer(dtype=BF16, fp8=True),
}


@pytest.mark.parametrize("case", RIGHT)
def test_right_kernels_pass_and_their_results_are_returned(case):
    torch.manual_seed(0)
    plain = Runner("interpret")(RIGHT[case]())
    torch.manual_seed(0)
    torch.testing.assert_close(compared(RIGHT[case]()), plain, atol=0, rtol=0)


WRONG = {
    "scale": (attention, lambda op, results: results[0][2].mul_(1.01), r"result 0: .* the first at \[2, 0, 0, "),
    "NaN": (attention, lambda op, results: results[0][1, 0, 0, 0].fill_(torch.nan), "being nan rather than 0"),
    "empty row": (attention, lambda op, results: results[1][1].zero_(), "result 1: .*0 rather than -inf"),
    "lost row": (write, lambda op, _: op.rope_cache[0, 5].zero_(), "the rows written to rope_cache"),
    "padding": (write, lambda op, _: op.latent_cache[-1, -1].zero_(), "latent_cache's other rows"),
    "8-bit scale": (
        lambda: write(formats.FP8_ROW),
        lambda op, _: op.latent_cache[0, 5, -1].add_(1),
        "the rows written to latent_cache",
    ),
    "other keys": (indexer, lambda op, results: results[1][0].add_(1), "the scores of"),
    "lost key": (indexer, lambda op, results: results[1][1, 0, 4].fill_(-1), "how many keys are selected"),
}


@pytest.mark.parametrize("case", WRONG)
def test_wrong_kernels_are_caught(case, monkeypatch):
    build, fault, message = WRONG[case]
    op = build()
    spoil(monkeypatch, type(op), fault)
    with pytest.raises(latentc.MismatchError, match=rf"{op.name} \(the test\) differs .*{message}"):
        compared(op)


def test_after_a_wrong_write_the_cache_holds_the_references_rows(monkeypatch):
    op = write()
    spoil(monkeypatch, KvUpdate, lambda op, _: op.latent_cache.zero_())
    with pytest.raises(latentc.MismatchError):
        compared(op)
    assert torch.equal(op.latent_cache[0, 5], op.latent[0]) and op.latent_cache[0, 6].isnan().all()


def test_keys_that_tie_for_the_last_place_may_swap(monkeypatch):
    op = indexer()
    op.q.zero_()
    spoil(monkeypatch, IndexerTopk, lambda op, results: results[1][0].add_(1))
    assert compared(op)[1][0, 0].tolist() == list(range(1, 9))


@pytest.mark.slow
def test_in_a_model_the_first_wrong_layer_is_named(monkeypatch, inductor_settings):
    model = families.build("deepseek_v3", num_hidden_layers=3, first_k_dense_replace=3)
    options = {"compare": True, "kernels": "interpret", "mode": "reduce-overhead"}
    compiled, calls = torch.compile(model, backend="latentc", options=options), []

    def wrong_from_the_second(op, results):
        calls.append(op)
        results[0].mul_(len(calls))

    spoil(monkeypatch, MlaAttention, wrong_from_the_second)
    message = r"mla_attention \(model.layers.1.self_attn at .*modeling_deepseek_v3.py:\d+\) differs"
    with pytest.raises(latentc.MismatchError, match=message) as caught:
        compare_steps(model, compiled, "static", [9, 10], eager_until=9)
    assert len(calls) == 2 and caught.value.op is calls[1]
    assert not inductor_settings


def test_the_reference_is_not_compared_with_itself():
    with pytest.raises(ValueError, match=r'nothing to compare.*kernels="interpret"'):
        compared(attention(), "reference")


@pytest.mark.gpu
def test_a_sparse_model_in_bf16_passes_on_a_card():
    model = families.build("deepseek_v32", dtype=BF16, device="cuda", first_k_dense_replace=1)
    compiled = Rewritten(model, options={"compare": True})
    assert compiled(families.prompt(2, 40, device="cuda")[0], use_cache=False).logits.isfinite().all()
    assert compiled.ops["sparse_attention"] == 2 and compiled.ops["moe"] == 1


def test_a_4_bit_value_may_be_one_step_off_but_no_more():
    def written(value):
        rows, cache = torch.full((1, 64), 6.0), torch.zeros(1, 1, 36, dtype=torch.uint8)
        rows[0, 0] = value
        given = dict(rope_cache=None, rope=None, slot_mapping=torch.tensor([0]), cache_format=formats.FP4_ROW)
        (op := KvUpdate(latent_cache=cache, latent=rows, **given)).reference()
        return op

    for value, is_near in ((4.9, True), (3.0, False)):
        ((_, *pair),) = written_rows(written(value), written(5.1))
        assert (difference(*pair) is None) == is_near

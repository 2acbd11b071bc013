"""Stock models through Dynamo and the passes: every layer matches, and the logits are eager's."""

from collections import Counter

import pytest
import torch

from latentc.ir import CacheSlots, MlaAttention, RankSelection, SparseAttention
from latentc.ir.attention import Attention
from latentc.ir.reader import Reader
from latentc.testing import Rewritten
from tests import families
from tests.models.stepping import CAPACITY, compare_steps, new_cache
from tests.runtime.helpers import EXPANDED

pytestmark = pytest.mark.models

LAYERS = 2
# Name: attention, cache, where each call ends, left padding. The context grows to five times the indexer's top-k.
SCENARIOS = {
    "static cache, padded": ("sdpa", "static", [20, 38, 39, 40], 3),
    "dynamic cache, padded": ("eager", "dynamic", [38, 39], 3),
    "static cache": ("eager", "static", [38, 39], 0),
    "dynamic cache": ("sdpa", "dynamic", [37, 38], 0),
    "no cache": ("sdpa", None, [40], 0),
}
# The other families take the first scenario's prefill in one call, which saves them a graph.
PREFILLED_IN_CHUNKS = ["deepseek_v3", "deepseek_v32", "hy_v4"]


def is_quick(family, scenario):
    """Every family meets the first scenario, and one dense and one sparse family meet each kind of cache."""
    if family in ("deepseek_v3", "deepseek_v32"):
        return scenario != "dynamic cache"
    return scenario == "static cache, padded"


def marks_of(family, scenario):
    if not is_quick(family, scenario):
        return pytest.mark.slow
    return () if family in families.CORE else pytest.mark.once


RUNS = [
    pytest.param(family, *scenario, id=f"{family}: {name}", marks=marks_of(family, name))
    for family in families.FAMILIES
    for name, scenario in SCENARIOS.items()
]


def assert_every_layer_lowered(family, compiled, cache):
    want, indexers = dict(families.FAMILIES[family].ops), families.FAMILIES[family].indexers
    assert compiled.reports and not compiled.declined
    if EXPANDED and family in ("glm5_next", "longcat_flash"):
        # Their own code breaks the graph, so a call is many graphs.
        total = sum((report.ops for report in compiled.reports), Counter())
        assert all(total[op] >= count and bool(total[op]) == bool(count) for op, count in want.items()), total
        return
    for report in compiled.reports:
        assert {op: report.ops[op] for op in want} == want
        # A DynamicCache grows by its own `cat`; only 5.27's indexer writes into it.
        assert (
            report.ops["kv_update"] >= 1 + indexers if cache == "static" else report.ops["kv_update"] in (0, indexers)
        )
    assert not compiled.calls(RankSelection)
    if cache is None or not (indexers and EXPANDED):
        assert all(call.get("key_weight") is not None for call in compiled.calls(Attention))


@pytest.mark.parametrize(("family", "attention", "cache", "steps", "left_pad"), RUNS)
@pytest.mark.quick(
    "deepseek_v32: static cache, padded",
    "deepseek_v3: dynamic cache, padded",
    "deepseek_v2: static cache, padded",
)
def test_every_layer_matches(family, attention, cache, steps, left_pad):
    # 5.17 breaks this family's graph inside the attention, whose eager form then has to return its weights.
    model = families.build(family, "sdpa" if EXPANDED and family == "glm5_next" else attention)
    compiled = Rewritten(model)
    steps = steps if family in PREFILLED_IN_CHUNKS else steps[-3:]
    # In 5.17, linear attention's prefill is a Python loop that takes a minute to trace.
    eager_until = steps[-2] if EXPANDED and cache and family in ("glm5_next", "kimi_linear") else 0
    compare_steps(model, compiled, cache, steps, left_pad, eager_until)
    assert_every_layer_lowered(family, compiled, cache)
    if family in families.CORE:
        assert left_pad or all(call.get("mask") is None for call in compiled.calls(Reader)), "bounds alone should do"
    if family in families.CORE and cache == "static":
        indexers = families.FAMILIES[family].indexers
        assert all(report.ops["kv_update"] == LAYERS + indexers for report in compiled.reports)
        assert len(compiled.calls(CacheSlots)) == 1 + bool(indexers)


@pytest.mark.once
@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("deepseek_v32", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_longer_cache_does_not_compile_again(family):
    model = families.build(family)
    compiled = Rewritten(model, dynamic=True)
    compare_steps(model, compiled, "dynamic", [37, 38, 39, 40])
    assert_every_layer_lowered(family, compiled, "dynamic")
    assert all(call.get("mask") is None for call in compiled.calls(Reader))
    assert len(compiled.reports) == 2


@pytest.mark.parametrize("left_pad", [0, 3])
@pytest.mark.quick("[3]")
def test_a_decode_step_makes_nothing_the_size_of_the_cache(left_pad):
    model = families.build("minicpm3")
    compiled = Rewritten(model)
    compare_steps(model, compiled, "static", [30, 31], left_pad, eager_until=30)
    assert compiled.largest_temporary() < 2 * CAPACITY * model.config.qk_rope_head_dim * 4
    assert len({call["key_end"] for call in compiled.calls(MlaAttention)}) == 1


@pytest.mark.parametrize(("attention", "left_pad"), [("sdpa", 0), ("eager", 5)])
@pytest.mark.slow
def test_a_sparse_prefill_makes_nothing_of_queries_times_keys(attention, left_pad):
    length = 101
    model = families.build("deepseek_v32", attention)
    compiled = Rewritten(model)
    compare_steps(model, compiled, None, [length], left_pad)
    values = [node.meta.get("val") for node in compiled.graphs[-1].nodes]
    shapes = [value.shape for value in values if isinstance(value, torch.Tensor)]
    assert shapes and all(sum(size in (length, length + 1) for size in shape) < 2 for shape in shapes)
    assert len(compiled.calls(SparseAttention)) == LAYERS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.quick("dtype0")
def test_half_precision_is_as_close_to_fp32_as_eager_is(dtype):
    ids, _ = families.prompt(2, 31)

    def last_step(model, forward):
        cache = families.cache_argument(model, new_cache("static", model))
        model(ids[:, :30], **cache)
        return forward(ids[:, 30:], **cache).logits.float()

    exact, model = families.build("minicpm3", "eager"), families.build("minicpm3", "eager", dtype)
    compiled, right = Rewritten(model), last_step(exact, exact)
    assert (last_step(model, compiled) - right).norm() <= 1.5 * (last_step(model, model) - right).norm()
    assert compiled.ops["mla_attention"] == LAYERS


@pytest.mark.once
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
@pytest.mark.quick("[deepseek_v3]")
def test_on_interpreted_kernels(family):
    model = families.build(family, num_hidden_layers=1)
    compiled = Rewritten(model, options={"kernels": "interpret"})
    compare_steps(model, compiled, "static", [19, 20], left_pad=3)
    assert {rewrite.runs_on for report in compiled.reports for rewrite in report.rewrites} == {"interpret"}


@pytest.mark.slow
def test_a_short_chunk_over_a_long_prefix_stays_sparse():
    model, dense = families.build("deepseek_v32"), families.build("deepseek_v32", index_topk=CAPACITY)
    compare_steps(model, Rewritten(model), "static", [30, 34], eager_until=30)
    with pytest.raises(AssertionError, match="not close"):
        compare_steps(model, dense, "static", [30, 34], eager_until=30)


@pytest.mark.slow
def test_a_graph_compiled_below_top_k_is_right_above_it():
    model = families.build("deepseek_v32")
    compiled = Rewritten(model)
    compare_steps(model, compiled, "static", list(range(5, 13)), eager_until=5)
    assert len(compiled.reports) == 1

"""Unmodified transformers models across ranks. The same model in one process gives the right logits."""

import pytest
import torch
import transformers

import latentc
from latentc.ir import GatherHeads, GatherShards, MergeShards, Moe
from latentc.ir.reductions import summing_group
from latentc.runtime.paged_cache import PagedCache
from latentc.runtime.parallel import Policy, ShardedCache, measure_traffic, set_policy
from latentc.testing import Rewritten
from tests import families
from tests.parallel.models import ONE_PLAN_AT_A_TIME, ONE_ROUTED_LAYER, distributed, tokens
from tests.parallel.world import on_ranks
from tests.runtime.helpers import EXPANDED

pytestmark = pytest.mark.models
ONE_DENSE_LAYER = dict(num_hidden_layers=1, first_k_dense_replace=1)


def assert_logits(got, want):
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


def check_plan(mesh, plan, form):
    model = families.build("deepseek_v3", device=mesh.device_type, **ONE_ROUTED_LAYER)
    compiled, (ids, _) = Rewritten(distributed(model, mesh, plan, form)), families.prompt(device=mesh.device_type)
    want = model(ids, use_cache=False).logits
    for first in (None, 0):
        set_policy(mesh, Policy(all_to_all_from=first))
        with measure_traffic() as sent:
            assert_logits(compiled(ids, use_cache=False).logits, want)
        assert ("all_to_all" in sent) == (plan == "expert" and first == 0)
    set_policy(mesh, Policy())
    assert len(compiled.graphs) == 1 and not compiled.declined
    assert compiled.ops == {"mla_attention": 1, "moe": 1}
    (call,) = compiled.calls(Moe)
    whole_or_cut = "partial" if ONE_PLAN_AT_A_TIME else "replicated"
    assert call["sharding"] == ("experts" if plan == "expert" else whole_or_cut)
    assert call["shared_partial"] == (plan == "tensor" or not ONE_PLAN_AT_A_TIME)
    # Only the attention's output projection is still reduced outside an op.
    assert len(list(filter(summing_group, compiled.graphs[0].nodes))) == (not ONE_PLAN_AT_A_TIME)


@pytest.mark.parametrize(("plan", "form"), [("tensor", "grouped_mm"), ("expert", "batched_mm")])
@on_ranks(2)
@pytest.mark.quick("tensor")
@pytest.mark.once
def test_transformers_plans(mesh, plan, form):
    check_plan(mesh, plan, form)


@pytest.mark.once
@pytest.mark.slow
@on_ranks(4)
def test_transformers_expert_plan_on_four_ranks(mesh):
    check_plan(mesh, "expert", "grouped_mm")


class Twins:
    """A model with a sharded cache, beside the same model in one process."""

    def __init__(self, model, twin, mesh, max_length=96, interleave=1, **options):
        self.model, self.twin, self.steps = model, twin, 0
        self.whole = PagedCache(model, 4 * max_length, max_length, page_size=4, **options)
        self.sharded = ShardedCache(
            twin, 4 * max_length, max_length, mesh=mesh, interleave=interleave, page_size=4, **options
        )

    def step(self, counts, forward=None, lookahead=0):
        for cache in (self.whole, self.sharded):
            for request in counts.keys() - cache.lengths.keys():
                cache.add(request)
        steps = [cache.prepare(counts, lookahead) for cache in (self.whole, self.sharded)]
        self.compare(steps, counts.values(), forward)
        return steps

    def compare(self, steps, counts, forward=None):
        self.steps += 1
        ids, real = tokens(counts, self.model.device, self.steps)
        want = self.model(ids, **steps[0].inputs()).logits
        with measure_traffic() as self.sent:
            assert_logits(
                (self.twin if forward is None else forward)(ids, **steps[1].inputs()).logits[real], want[real]
            )


def latent_bytes(cache):
    return sum(pool.nbytes for pool in cache.groups["attention"].buffers())


@on_ranks(2, 4, gpu=True)
@pytest.mark.once
def test_eager_generation_with_a_sharded_cache(mesh):
    for family, interleave in (("deepseek_v2", 1), ("deepseek_v32", 2)):
        model = families.build(family, device=mesh.device_type)
        ids, mask = families.prompt(left_pad=3, device=mesh.device_type)
        cache = ShardedCache(model, 1024, 32, mesh=mesh, interleave=interleave, page_size=4)
        settings = dict(attention_mask=mask, max_new_tokens=3, do_sample=False, disable_compile=True)
        settings |= dict(return_dict_in_generate=True, output_logits=True)
        got = model.generate(ids, **settings, **families.cache_argument(model, cache))
        assert_logits(got.logits, model.generate(ids, **settings).logits)
        whole = PagedCache(model, 1024, 32, page_size=4)
        # Each has one spare block.
        assert latent_bytes(cache) == pytest.approx(latent_bytes(whole) / mesh.size(), rel=0.02)


@on_ranks(2, 4, gpu=True)
@pytest.mark.slow
def test_a_compiled_step_attends_locally_and_its_traffic_is_constant(mesh):
    model = families.build("deepseek_v2", device=mesh.device_type, **ONE_DENSE_LAYER)
    twins, compiled = Twins(model, model, mesh), Rewritten(model, dynamic=mesh.size() == 2)
    # Request "b" leaves all but one rank empty.
    twins.step({"a": 5})
    twins.step({"a": 2, "b": 1}, compiled)
    short = twins.sent
    twins.step({"a": 80, "b": 33})
    eager = twins.sent
    twins.step({"a": 2, "b": 2}, compiled)
    assert len(compiled.graphs) == 1 and not compiled.declined
    assert not compiled.calls(GatherShards) and not compiled.calls(GatherHeads) and compiled.calls(MergeShards)
    # Sequences, queries and heads, times an output and its log-sum-exp.
    assert twins.sent == short == {"all_gather": (mesh.size() - 1) * 2 * 2 * 4 * (24 + 1) * 4}
    assert eager["all_gather"] == (mesh.size() - 1) * 2 * (96 // mesh.size()) * (64 + 16) * 4


@pytest.mark.parametrize("family", ["deepseek_v3", "hy_v4"])
@on_ranks(2)
@pytest.mark.quick("deepseek_v3")
@pytest.mark.once
def test_a_compiled_forward_with_padding_holes_and_sinks(mesh, family):
    sizes = (
        dict(mlp_layer_types=["dense"], indexer_types=["full"]) if family == "hy_v4" else dict(first_k_dense_replace=1)
    )
    model = families.build(family, "eager", num_hidden_layers=1, **sizes)
    cache = ShardedCache(model, 256, 32, mesh=mesh, interleave=2, page_size=4, own_heads=family == "hy_v4")
    compiled, (ids, mask) = Rewritten(model), families.prompt(length=23, left_pad=3)
    mask[1, 6:9] = family == "hy_v4"
    model(ids[:, :21], attention_mask=mask[:, :21], **families.cache_argument(model, cache))
    got = compiled(ids[:, 21:], attention_mask=mask, **families.cache_argument(model, cache)).logits
    assert_logits(got, model(ids, attention_mask=mask, use_cache=False).logits[:, 21:])
    assert compiled.calls(MergeShards) and not compiled.calls(GatherShards) and not compiled.declined


@pytest.mark.once
@on_ranks(2)
def test_a_long_prefill_keeps_the_gather_because_that_sends_less(mesh):
    model = families.build("deepseek_v2", **ONE_DENSE_LAYER)
    compiled = Rewritten(model)
    Twins(model, model, mesh, max_length=32).step({"a": 30}, compiled)
    assert compiled.calls(GatherShards) and not compiled.calls(MergeShards) and not compiled.declined


@pytest.mark.once
@pytest.mark.slow
@on_ranks(2, gpu=True)
def test_everything_together(mesh):
    """Inductor, parallel experts, a sharded cache, 8-bit caches, drafts, and a context of 25 times the top-k."""
    model = families.build("deepseek_v32", device=mesh.device_type, **ONE_ROUTED_LAYER)
    twin = distributed(model, mesh, "expert")
    # Expanded keys and values have no 8-bit format.
    twins = Twins(model, twin, mesh, max_length=224, interleave=2, fp8_attention=not EXPANDED, fp8_indexer=True)
    twins.step({"a": 200, "b": 3})
    compiled, kept = torch.compile(twin, backend="latentc", dynamic=False), torch.tensor([1, 3], device=model.device)
    with latentc.record() as reports:
        for first in (None, 0):
            set_policy(mesh, Policy(all_to_all_from=first))
            # Two drafts a request are verified. Request "a" keeps neither, and two more are drafted.
            verified = twins.step({"a": 3, "b": 3}, compiled, lookahead=2)
            assert twins.sent["all_gather"] < 10_000
            for drafts in zip(*(step.drafts(kept, 2) for step in verified), strict=True):
                twins.compare(drafts, [1, 1])
            twins.whole.rollback("a", 2)
            twins.sharded.rollback("a", 2)
    set_policy(mesh, Policy())
    assert len(reports) == 1 and not reports[0].declined, "\n".join(map(str, reports))
    assert reports[0].ops == {"moe": 1, "sparse_attention": 1, "indexer_topk": 1, "kv_update": 2}


@on_ranks(4)
def test_bad_caches(mesh):
    config = transformers.DeepseekV3Config(**families.SIZES | dict(num_attention_heads=6))
    with pytest.raises(ValueError, match="theirs differ in interleave"):
        ShardedCache(config, 64, mesh=mesh, interleave=1 + mesh.get_local_rank() % 2)
    # Only the last rank makes these calls, so one that reached a collective would hang.
    if mesh.get_local_rank() == 3:
        with pytest.raises(ValueError, match="6 heads do not divide among 4 ranks"):
            ShardedCache(config, 64, mesh=mesh, own_heads=True)
        with pytest.raises(ValueError, match="not a multiple of interleave=5"):
            ShardedCache(config, 64, mesh=mesh, interleave=5)

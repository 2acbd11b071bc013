"""The common batch, the builders, and the ops on what they build."""

import itertools
import random

import pytest
import torch

import latentc
from latentc.ir import IndexerTopk, KvUpdate, MlaAttention, SparseAttention
from latentc.runtime import AttentionBuilder, Batch, IndexerBuilder, Metadata, Rope, build_metadata, write_runs
from latentc.runtime.groups import CacheGroup
from latentc.runtime.growing_cache import GrowingCache
from latentc.testing import check_rewrite
from tests import families

tensor = torch.tensor
BUILDERS = {"attention": AttentionBuilder(16), "indexer": IndexerBuilder(8)}
TABLE = tensor([[4, 1, 6], [2, 7, 0], [5, 3, 8]])


@pytest.mark.parametrize("ragged", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_each_group_addresses_its_own_pages(seed, ragged):
    draw = random.Random(seed)
    page_size, sequences = draw.choice([1, 2, 3, 6, 12]), draw.randint(1, 5)
    queries = [draw.choice([0, 1, 1, 4, 9]) for _ in range(sequences)]
    lengths = [count and count + draw.randrange(27) for count in queries]
    table = torch.randperm(3 * sequences).view(sequences, 3)
    make, width = (Batch.ragged, sum(queries) + 3) if ragged else (Batch.padded, 10)
    step = build_metadata({"g": IndexerBuilder(page_size)}, make(tensor(queries), tensor(lengths), table, 12, width))

    rows = [[(i, p) for p in range(n - q, n)] for i, (q, n) in enumerate(zip(queries, lengths, strict=True))]
    rows = [list(itertools.chain(*rows))] if ragged else rows

    def expected(of, padding):
        return [[of(*token) for token in row] + [padding] * (width - len(row)) for row in rows]

    reads, slots = step.reads["g"], torch.atleast_2d(step.slots["g"]).tolist()
    assert slots == expected(lambda i, p: int(table[i, p // 12]) * 12 + p % 12, -1)
    assert slots == expected(lambda i, p: int(reads.block_table[i, p // page_size]) * page_size + p % page_size, -1)
    assert reads.key_end.tolist() == expected(lambda i, p: p + 1, 0)
    assert reads.positions.tolist() == expected(lambda i, p: p, 0)
    assert reads.seq_lens.tolist() == lengths and not reads.block_table[tensor(lengths) == 0].any()


def test_builders_share_no_buffer_and_readers_get_no_slots():
    frequencies = tensor([1.0, 0.1])
    builders = {
        "attention": AttentionBuilder(16, Rope(frequencies, interleaved=True)),
        "indexer": IndexerBuilder(16, Rope(frequencies, scale=2.0)),
    }
    batch = Batch.ragged(tensor([1, 2, 0]).int(), tensor([4, 2, 0]).int(), TABLE.int(), 16, tokens=8)
    step = build_metadata(builders, batch)
    held = [*step.reads["attention"], *step.reads["indexer"], *step.slots.values(), *vars(batch).values()]
    memories = [field.untyped_storage().data_ptr() for field in held if isinstance(field, torch.Tensor)]
    assert len(set(memories)) == len(memories) == 20
    assert not any("slot" in name for name in Metadata._fields)
    # The padded width, not the 3 real tokens, sizes everything.
    assert {reads.cos.shape for reads in step.reads.values()} == {(1, 8, 4)}
    torch.testing.assert_close(step.reads["attention"].sin[0, 0], tensor([3.0, 3.0, 0.3, 0.3]).sin())
    torch.testing.assert_close(step.reads["indexer"].cos[0, 0], 2 * tensor([3.0, 0.3, 3.0, 0.3]).cos())


def test_runs_of_consecutive_slots():
    runs = write_runs(tensor([6, 7, 8, 9, -1, 20]), 4)
    assert torch.stack(runs, 1).tolist() == [[2, 0, 6], [2, 2, 8], [1, 5, 20]] + [[0, 0, 0]] * 3
    assert write_runs(tensor([-1, 0, 1, -1, 2, 1]), 4).lengths.tolist() == [2, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("cache_format", ["plain", "fp8_row", "fp8_page"])
@pytest.mark.parametrize("queries", [[60, 50], [1, 3]], ids=["copied by runs", "scattered"])
def test_a_groups_write_stores_the_bytes_that_kv_update_does(cache_format, queries):
    fields = [(32,)] if cache_format == "fp8_page" else [(32,), (16,)]
    group, twin = (CacheGroup(AttentionBuilder(64), [0], fields, torch.float32, cache_format, True) for _ in range(2))
    for each in (group, twin):
        each.allocate(9, 64, torch.device("cpu"))
    slots = group.builder.slots(Batch.padded(tensor(queries), tensor([100, 50]), TABLE[:2], 64, max(queries)))
    rows = [torch.randn(*slots.shape, *field).masked_fill(slots[..., None] < 0, torch.nan) for field in fields]
    with torch.profiler.profile() as profile:
        group.write(0, slots, rows)
    assert any("index_put" in event.name for event in profile.events()) == (queries == [1, 3])
    latentc.ops.kv_update(*[*twin.caches(0), None][:2], *[*rows, None][:2], slots, cache_format)
    assert twin.buffers()[0].any() and torch.equal(group.buffers()[0], twin.buffers()[0])


def ramp_step(runner, caches, queries, lengths, tokens):
    """Token p's latent is all p and indexer scores rise with p. Returns dense outputs, sparse outputs and picks."""
    step = build_metadata(BUILDERS, Batch.ragged(tensor(queries), tensor(lengths), TABLE[: len(queries)], 16, tokens))
    for name, cache in caches.items():
        reads = step.reads[name]
        rows = reads.positions[0, :, None].float().where(reads.key_end.T > 0, torch.nan).expand(-1, 32)
        runner(KvUpdate(latent_cache=cache, rope_cache=None, latent=rows, rope=None, slot_mapping=step.slots[name]))
    q, weights = torch.zeros(1, tokens, 4, 32), torch.ones(1, tokens, 4)
    scoring = step.reads["indexer"].addressing()
    _, picks = runner(IndexerTopk(q=q + 1, weights=weights, key_cache=caches["indexer"], k=8, **scoring))
    common = dict(q=q, q_rope=None, latent_cache=caches["attention"], rope_cache=None, scale=1.0)
    common |= step.reads["attention"].addressing()
    dense, sparse = runner(MlaAttention(**common))[0], runner(SparseAttention(**common, indices=picks))[0]
    return dense[0, :, 0, 0], sparse[0, :, 0, 0], picks[0]


def poisoned():
    return {"attention": torch.full((9, 16, 32), torch.nan), "indexer": torch.full((18, 8, 32), torch.nan)}


@pytest.mark.quick("reference")
def test_a_ragged_batch_mixes_decode_a_fresh_prefill_and_a_continued_one(runner):
    caches = poisoned()
    ramp_step(runner, caches, [18, 0, 40], [18, 0, 40], 58)
    dense, sparse, _ = ramp_step(runner, caches, [1, 3, 2], [19, 3, 42], 8)
    torch.testing.assert_close(dense, tensor([9, 0, 0.5, 1, 20, 20.5, 0, 0]))
    torch.testing.assert_close(sparse, tensor([14.5, 0, 0.5, 1, 36.5, 37.5, 0, 0]))
    assert [int((~cache[..., 0].isnan()).sum()) for cache in caches.values()] == [19 + 3 + 42] * 2


def test_a_step_without_tokens_gives_empty_results(runner):
    caches = poisoned()
    assert [result.shape[0] for result in ramp_step(runner, caches, [0, 0], [0, 0], 0)] == [0, 0, 0]
    assert all(cache.isnan().all() for cache in caches.values())


def test_sequences_shorter_than_the_draft_width_select_what_they_have(runner):
    step = build_metadata(BUILDERS, Batch.padded(tensor([0, 2]), tensor([0, 2]), TABLE[:2], 16, width=4))
    q, keys = torch.ones(2, 4, 4, 32), torch.randn(18, 8, 32)
    _, picks = runner(IndexerTopk(q=q, weights=q[..., 0], key_cache=keys, k=8, **step.reads["indexer"].addressing()))
    assert (picks >= 0).sum(-1).tolist() == [[0, 0, 0, 0], [1, 2, 0, 0]]


def test_builders_with_one_page_size_compile_with_the_ops():
    builders = {"attention": AttentionBuilder(16), "indexer": IndexerBuilder(16)}

    def layer(queries, lengths, table, latents, keys, rows, q):
        reads, slots = build_metadata(builders, Batch.ragged(queries, lengths, table, 16, tokens=4))
        latentc.ops.kv_update(latents, None, rows, None, slots["attention"])
        latentc.ops.kv_update(keys, None, -rows, None, slots["indexer"])
        _, picks = latentc.ops.indexer_topk(q, q[..., 0], keys, 8, **reads["indexer"].addressing())
        return latentc.ops.sparse_attention(q, None, latents, None, 0.2, picks, **reads["attention"].addressing())

    tensors = (torch.randn(shape) for shape in [(9, 16, 32), (9, 16, 32), (4, 32), (1, 4, 4, 32)])
    rewritten = check_rewrite(layer, tensor([1, 2, 0]), tensor([20, 33, 0]), TABLE, *tensors)
    assert rewritten.ops == {"kv_update": 2, "indexer_topk": 1, "sparse_attention": 1}


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_a_growing_cache_derives_what_the_builders_do(family):
    cache = GrowingCache(families.build(family).config, torch.float32, torch.device("cpu"))
    for request in "abc":
        cache.add(request)
    for counts in ({"a": 70, "b": 3}, {"c": 1, "b": 130, "a": 60}, {"b": 1}):
        cache.make_room(counts)
        step = cache.prepare(counts, shape=(4, 130))
        batch = Batch.padded(step.batch.query_lens, step.batch.seq_lens, step.batch.block_table, cache.block_size, 130)
        torch.testing.assert_close(vars(step.batch), vars(batch))
        torch.testing.assert_close((step.reads, step.slots), tuple(build_metadata(step.builders, batch)))

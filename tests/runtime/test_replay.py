"""Replay and persistent metadata. On a CPU the same buffers are used without a CUDA graph."""

import gc
import random

import pytest
import torch
import triton

import latentc
from latentc.ir import formats
from latentc.runtime import AttentionBuilder, Batch, IndexerBuilder, PersistentMetadata, PoolFullError, Replay
from tests import families
from tests.runtime.helpers import (
    DEVICES,
    assert_same_bytes,
    model_of,
    needs_latent,
    padded,
    quiet,
    replay_step,
    run_step,
    snapshot,
    tokens,
    without_inductor,
)  # fmt: skip

pytestmark = [pytest.mark.models, quiet]


def serving(device, shapes, max_tokens=512, family="deepseek_v32", **compilation):
    model = model_of(family, device=device, first_k_dense_replace=2)
    cache = latentc.PagedCache(model, max_tokens, 64, page_size=16)
    return (
        model,
        cache,
        lambda: Replay(cache, lambda step, ids: model(ids, **step.inputs()).logits, shapes, **compilation),
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.once
def test_warm_up_capture_and_padded_rows_change_no_other_page(device):
    backend = "latentc" if device == "cuda" else without_inductor
    model, cache, capture = serving(device, [(4, 1)], backend=backend)
    histories = {}
    for buffer in cache.buffers():
        buffer.normal_()
    for name in range(4):
        cache.add(name)
    run_step(model, model, cache, histories, {name: tokens(6 + name, name) for name in range(4)})
    before = snapshot(cache)
    replay = capture()
    assert_same_bytes(cache.buffers(), before)

    replay_step(replay, model, histories, {name: tokens(1, 9 + name) for name in range(4)})
    before = snapshot(cache)
    # It was captured with nothing cached, and now runs past the top-k of 8.
    for turn in range(5):
        replay_step(replay, model, histories, {0: tokens(1, 20 + turn)})
    for buffer, earlier in zip(cache.buffers(), before, strict=True):
        assert (buffer != earlier).flatten(1).any(1).nonzero().flatten().tolist() == [1]


def test_the_smallest_shape_runs_and_a_larger_batch_runs_uncaptured():
    seen, histories = [], {}
    model, cache, _ = serving("cpu", [])

    def logits(step, ids):
        seen.append(tuple(ids.shape))
        return model(ids, **step.inputs()).logits

    replay = Replay(cache, logits, [(4, 3), (2, 1)], backend=None)
    for name in "abc":
        cache.add(name)
    seen.clear()
    for counts in [{"a": 20, "b": 2}, {"b": 1}, {"a": 1, "b": 1, "c": 1}, {"c": 3}]:
        replay_step(replay, model, histories, {name: tokens(count, len(seen)) for name, count in counts.items()})
    assert seen == [(2, 20), (2, 1), (4, 3), (4, 3)]


def test_a_failed_step_changes_no_request():
    model, cache, capture = serving("cpu", [(1, 20)], max_tokens=32, backend=None)
    replay, histories = capture(), {}
    cache.add("a")
    replay_step(replay, model, histories, {"a": tokens(15, 0)})
    for error, message, counts, inputs in [
        (PoolFullError, "pool is full", {"a": 20}, [padded([tokens(20, 1)])]),
        (ValueError, r"input 0 is torch.int64 \[1, 3\]", {"a": 2}, [padded([tokens(3, 1)])]),
        (ValueError, "takes 1 inputs, but 0", {"a": 2}, []),
        (ValueError, "at least one request", {}, []),
        (IndexError, "out of range", {"a": 2}, [padded([[1, families.VOCABULARY]])]),
    ]:
        with pytest.raises(error, match=message):
            replay(counts, *inputs)
        assert cache.lengths == {"a": 15} and cache.free_tokens == 16
    replay_step(replay, model, histories, {"a": tokens(2, 2)})


@pytest.mark.gpu
def test_a_thousand_steps_compile_nothing_allocate_nothing_and_never_wait(monkeypatch):
    model, cache, capture = serving("cuda", [(3, 1), (17, 3)], max_tokens=17 * 64)
    replay, draw, histories, compiled = capture(), random.Random(0), {name: [] for name in range(17)}, []
    for name in histories:
        cache.add(name)

    def step():
        names = draw.sample(range(17), draw.choice([1, 2, 3, 16, 17]))
        new = {name: tokens(draw.choice([1, 1, 1, 3]), draw.randrange(9999)) for name in names}
        for name in names:
            if len(histories[name]) > 61:
                histories[name] = histories[name][: draw.randrange(30)]
                cache.rollback(name, cache.lengths[name] - len(histories[name]))
            histories[name] += new[name]
        replay({name: len(row) for name, row in new.items()}, padded(new.values()))

    for _ in range(20):
        step()
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: compiled.append(event))
    memory = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with latentc.record() as reports, torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(1000):
                step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not reports and not compiled
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == memory
    replay_step(replay, model, histories, {name: tokens(1, name) for name in histories if len(histories[name]) < 64})


@pytest.mark.gpu
def test_a_graph_outlives_larger_batches_other_shapes_and_garbage_collection():
    model, cache, capture = serving("cuda", [(1, 1)], family="deepseek_v3")
    replay, histories = capture(), {}
    cache.add("a")
    run_step(model, model, cache, histories, {"a": tokens(20, 0)})
    latent, q = torch.randn(64, 4096, 64, device="cuda"), torch.randn(64, 200, 4, 64, device="cuda")
    for size in range(1, 201):
        latentc.ops.mla_attention(q[:, : 1 if size < 200 else size], None, latent[:, : 16 * size], None, 0.1)
    del latent, q
    gc.collect()
    torch.cuda.empty_cache()
    sentinels = [torch.full((1 << bits,), 7.0, device="cuda") for bits in range(4, 22) for _ in range(4)]
    for turn in range(3):
        replay_step(replay, model, histories, {"a": tokens(1, turn)})
    assert all(bool((sentinel == 7).all()) for sentinel in sentinels)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_generate_under_cuda_graphs(family):
    model = families.build(family, device="cuda", first_k_dense_replace=2)
    ids, mask = families.prompt(left_pad=5, device="cuda")
    settings = dict(attention_mask=mask, max_new_tokens=24, do_sample=False)
    right = model.generate(ids, **settings)
    cache = latentc.PagedCache(model, 128, 64, page_size=8)
    compiled = families.transformers.CompileConfig(backend="latentc", fullgraph=True)
    with latentc.record() as reports:
        for _ in range(2):
            cache.reset()
            got = model.generate(ids, **families.cache_argument(model, cache), compile_config=compiled, **settings)
            assert torch.equal(got, right)
    assert len(reports) == 1 and reports[0].ops["kv_update"] >= 2 and not reports[0].declined


def retrieve(step, latent, rope, key, q, wanted):
    """One sparse layer in plain PyTorch. Returns its output, and the positions that it selected."""
    latents, ropes = step.update(latent[:, None], rope[:, None], 0)
    keys = step.update_indexer(key, 0)
    scores = (wanted.float() @ keys.float()[:, None].mT).relu().sum(2)
    hidden = torch.arange(keys.shape[1], device=key.device) >= step.reads["indexer"].key_end[..., None]
    best, picks = scores.masked_fill(hidden, -torch.inf).topk(64)
    width = latents.shape[2]
    listed = (picks + step.shift[:, None, None]).masked_fill(best == -torch.inf, width)
    mask = listed.new_zeros((*picks.shape[:2], width + 1), dtype=torch.bool).scatter(2, listed, True)[
        :, None, :, :width
    ]
    joined, values = (rows.expand(-1, q.shape[2], -1, -1) for rows in (torch.cat([latents, ropes], -1), latents))
    return torch.nn.functional.scaled_dot_product_attention(q.transpose(1, 2), joined, values, mask), picks[..., 0]


@needs_latent
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("device", "length"), [("cpu", 700), pytest.param("cuda", 40_000, marks=pytest.mark.gpu)])
def test_a_planted_row_is_retrieved_alike_eager_and_replayed(device, length, fp8):
    def drawn(*shape):
        return torch.randn(shape, device=device).bfloat16()

    config = families.transformers.DeepseekV32Config(num_hidden_layers=1)
    cache = latentc.PagedCache(
        config, length + 1, fp8_attention=fp8, fp8_indexer=fp8, one_buffer=True, dtype=torch.bfloat16, device=device
    )
    inputs = [drawn(1, 1, *shape) for shape in [(512,), (64,), (128,), (64, 576), (64, 128)]]
    with latentc.record() as reports:
        backend = "latentc" if device == "cuda" else without_inductor
        replay = Replay(cache, retrieve, [(2, 1)], inputs=[given[0, 0] for given in inputs], backend=backend)
    assert reports[0].ops == {"kv_update": 2, "indexer_topk": 1, "sparse_attention": 1} and not reports[0].declined

    latent, rope, key = (drawn(1, length, width) for width in (512, 64, 128))
    planted = length * 4 // 5 + 3
    inputs[3][:] = 4 * torch.cat([latent[0, planted], rope[0, planted]])
    inputs[4][:] = key[0, planted]
    cache.add("a")
    prefill = cache.prepare({"a": length})
    prefill.update(latent[:, None], rope[:, None], 0)
    prefill.update_indexer(key, 0)
    eager = retrieve(cache.prepare({"a": 1}), *inputs)
    cache.rollback("a", 1)
    replayed = replay({"a": 1}, *inputs)

    stored = latent[0, planted]
    if fp8:
        stored = formats.dequantise(*formats.quantise(stored, formats.FP8_ROW), formats.FP8_ROW).bfloat16()
    for out, position in (eager, replayed):
        assert int(position) == planted
        assert torch.equal(out, stored.expand(1, 64, 1, 512))


@pytest.mark.parametrize("device", DEVICES)
def test_an_engine_captures_direct_ops_over_persistent_metadata(device, tmp_path, monkeypatch):
    metadata = PersistentMetadata({"attention": AttentionBuilder(16), "indexer": IndexerBuilder(8)})
    table = torch.tensor([[3, 0], [1, 5], [2, 4], [7, 6]], device=device)

    def refresh(query_lens, seq_lens, draft_step=0):
        lengths = (torch.tensor(given, device=device) for given in (query_lens, seq_lens))
        return metadata.refresh(Batch.ragged(*lengths, table, 16, tokens=4), draft_step)

    # The ramp: position p's latent is all p, so that a zero query gives the mean of the visible positions.
    # Its width is this test's own, so that no kernel for it exists before the capture.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cache, q = torch.full((8, 16, 40), torch.nan, device=device), torch.zeros(1, 4, 4, 40, device=device)
    cache[table] = torch.arange(32.0, device=device).view(2, 16, 1)
    step = refresh([0] * 4, [0] * 4)
    reads, before = step.reads["attention"], cache.clone()

    def layer():
        rows = reads.positions[0].float().where(reads.key_end[0] > 0, torch.nan)[:, None].expand(-1, 40)
        latentc.ops.kv_update(cache, None, rows + 0, None, step.slots["attention"])
        return latentc.ops.mla_attention(q, None, cache, None, 1.0, **reads.addressing())[0]

    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = layer()

    for query_lens, seq_lens, means in [
        ([1, 1, 1, 1], [20, 9, 32, 3], [9.5, 4, 15.5, 1]),
        ([1, 0, 0, 1], [5, 0, 0, 1], [2, 0, 0, 0]),
        ([3, 0, 0, 0], [19, 0, 0, 0], [8, 8.5, 9, 0]),
    ]:
        assert refresh(query_lens, seq_lens) is step
        later = refresh([1] * 4, [7] * 4, draft_step=1)
        assert later.slots["attention"].data_ptr() != step.slots["attention"].data_ptr()
        if device == "cuda":
            graph.replay()
        else:
            out = layer()
        torch.testing.assert_close(out[0, :, 0, 0].cpu(), torch.tensor(means).float())
        assert_same_bytes([cache], [before])

"""A cache's own gather and scatter become a block table and `kv_update`, however they are spelled."""

import pytest
import torch

import latentc
from latentc.ir import IndexerTopk, KvUpdate, MlaAttention, formats
from latentc.ir.encoding import DecodePages, EncodeRows
from latentc.testing import Rewritten, check_rewrite
from tests import families
from tests.runtime.helpers import (
    assert_logits,
    model_of,
    needs_latent,
    padded,
    quiet,
    replay_step,
    run_step,
    solo_logits,
    tokens,
    without_inductor,
)  # fmt: skip

PAGES, PAGE = 12, 8


def attend(q, rows, lengths):
    """Absorbed attention over `rows` `[batch, keys, 32 + 16]`."""
    hidden = torch.arange(rows.shape[1]) >= lengths[:, None, None, None]
    scores = torch.einsum("bqhd,bkd->bqhk", q, rows).masked_fill(hidden, -torch.inf)
    return torch.einsum("bqhk,bkd->bqhd", (scores * 0.2).softmax(-1), rows[..., :32])


def operands():
    table = torch.tensor([[7, 2, 9], [4, 11, 0]])
    return torch.randn(2, 1, 4, 48), torch.randn(PAGES, PAGE, 48), table, torch.tensor([23, 10])


def slots_in(table):
    return (table[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1)


GATHERS = {
    "pages": (PAGE, lambda pool, table: pool[table].flatten(1, 2)),
    "pages counted from the end": (PAGE, lambda pool, table: pool[table - PAGES].flatten(1, 2)),
    "index_select": (PAGE, lambda pool, table: pool.index_select(0, table.view(-1)).view(2, -1, 48)),
    "cut within a page": (PAGE, lambda pool, table: pool[table].flatten(1, 2)[:, :21]),
    "cut at a page": (PAGE, lambda pool, table: pool[table].flatten(1, 2)[:, :16]),
    "one page a sequence": (PAGE, lambda pool, table: pool[table[:, 0]]),
    "slots": (1, lambda pool, table: pool.view(-1, 48)[slots_in(table)]),
    "shifted slots": (1, lambda pool, table: pool.view(-1, 48)[slots_in(table).roll(3, 1)]),
    "pages, then shifted": (
        1,
        lambda pool, table: (
            pool[table].flatten(1, 2).take_along_dim((torch.arange(26) - table[:, :1] + 24)[..., None] % 24, 1)
        ),
    ),
    "page and offset": (1, lambda pool, table: pool[slots_in(table) // PAGE, torch.arange(24) % PAGE]),
    "embedding": (1, lambda pool, table: torch.nn.functional.embedding(slots_in(table), pool.flatten(0, 1))),
    "gather": (
        1,
        lambda pool, table: (
            pool.view(1, -1, 48).expand(2, -1, -1).gather(1, slots_in(table)[..., None].expand(-1, -1, 48))
        ),
    ),
}


@pytest.mark.parametrize("spelling", GATHERS)
def test_a_gather_becomes_a_block_table(spelling):
    page_size, gather = GATHERS[spelling]
    rewritten = check_rewrite(lambda q, pool, table, lengths: attend(q, gather(pool, table), lengths), *operands())
    (call,) = rewritten.calls(MlaAttention)
    assert call["latent_cache"].meta["val"].shape == (PAGES * PAGE // page_size, page_size, 32)
    assert not rewritten.declined and rewritten.largest_temporary() < 2 * PAGE * 48 * 4


def test_sizes_may_be_symbolic():
    def function(q, pool, table, lengths):
        return attend(q, pool[table].flatten(1, 2), lengths)

    rewritten, (_, pool, *_) = Rewritten(function, dynamic=None), operands()
    for batch, columns in [(2, 3), (3, 4), (5, 2)]:
        given = torch.randn(batch, 1, 4, 48), pool, torch.randint(PAGES, (batch, columns)), torch.full((batch,), 13)
        torch.testing.assert_close(rewritten(*given), function(*given))
    assert len(rewritten.graphs) == 2 and rewritten.calls(MlaAttention)[0]["block_table"] is not None


def skipping(pool, where, live, rows):
    pool[where] = torch.where(live[:, None], rows, pool[where])


WRITES = {
    "slots": lambda pool, slots, rows: pool.view(-1, 48).index_copy_(0, slots, rows),
    "page and offset": lambda pool, slots, rows: pool.index_put_((slots // PAGE, slots % PAGE), rows),
    "skipping slots": lambda pool, slots, rows: skipping(pool.view(-1, 48), (slots,), slots > 80, rows),
    "skipping pages": lambda pool, slots, rows: skipping(pool, (slots // PAGE - PAGES, slots % PAGE), slots < 80, rows),
}


@pytest.mark.parametrize("spelling", WRITES)
def test_a_scatter_becomes_kv_update(spelling):
    def function(q, pool, table, lengths, slots, rows):
        WRITES[spelling](pool, slots, rows)
        return attend(q, pool[table].flatten(1, 2), lengths)

    rewritten = check_rewrite(function, *operands(), torch.tensor([78, 89]), torch.randn(2, 48))
    assert rewritten.ops == {"kv_update": 1, "mla_attention": 1} and not rewritten.declined
    assert "aten.index" not in str(rewritten)


def test_a_write_that_keeps_other_rows_than_it_replaces_skips_nothing():
    def function(q, pool, table, lengths, slots, rows):
        flat = pool.view(-1, 48)
        flat[slots] = torch.where(slots[:, None] > 80, rows, flat[slots - 1])
        return attend(q, pool[table].flatten(1, 2), lengths)

    assert check_rewrite(function, *operands(), torch.tensor([78, 89]), torch.randn(2, 48)).ops["kv_update"] == 1


def test_rows_from_the_pool_itself_are_read_before_any_is_written():
    def function(q, pool, table, lengths, slots):
        flat = pool.view(-1, 48)
        skipping(flat, (slots,), slots > 0, flat[:-1].clone())
        return attend(q, pool[table].flatten(1, 2), lengths)

    check_rewrite(function, *operands(), torch.arange(1, PAGES * PAGE), options={"kernels": "interpret"})


def raises_as_eager_does(function, *args):
    with pytest.raises((IndexError, RuntimeError)):
        function(*args)
    rewritten = Rewritten(function)
    with pytest.raises((IndexError, ValueError), match="out"):
        rewritten(*args)
    assert rewritten.calls(MlaAttention)[0]["block_table"] is not None


@pytest.mark.parametrize(("spelling", "page"), [("pages", PAGES), ("index_select", -1), ("slots", -PAGES - 1)])
def test_a_page_outside_the_pool_is_an_error_even_where_no_query_sees_it(spelling, page):
    q, pool, table, lengths = operands()
    table[1, 2] = page
    raises_as_eager_does(lambda q, pool, table: attend(q, GATHERS[spelling][1](pool, table), lengths), q, pool, table)


@pytest.mark.parametrize(("page", "offset", "live"), [(PAGES, 0, False), (3, PAGE, True), (-PAGES - 1, 7, True)])
def test_a_write_outside_the_pool_is_an_error_even_where_it_is_skipped(page, offset, live):
    def function(q, pool, table, lengths, pages, offsets, live, rows):
        skipping(pool, (pages, offsets), live, rows)
        return attend(q, pool[table].flatten(1, 2), lengths)

    where = map(torch.tensor, ([2, page], [0, offset], [True, live]))
    raises_as_eager_does(function, *operands(), *where, torch.randn(2, 48))


@pytest.mark.parametrize("changed", ["pool", "table"])
def test_a_gather_stays_if_its_sources_change_before_the_attention(changed):
    def function(q, pool, table, lengths):
        rows = pool[table].flatten(1, 2)
        {"pool": pool, "table": table}[changed].zero_()
        return attend(q, rows, lengths)

    assert check_rewrite(function, *operands()).calls(MlaAttention)[0].get("block_table") is None


@pytest.mark.parametrize(
    ("reason", "gather"),
    [
        ("one pool", lambda pool, table: pool[:, :2].gather(0, table.T[:2, :, None].expand(-1, -1, 48))),
        ("viewed as pages", lambda pool, table: pool.transpose(0, 1)[table % PAGE, table]),
    ],
)
def test_other_gathers_are_declined_with_a_reason(reason, gather):
    rewritten = check_rewrite(lambda q, pool, table, lengths: attend(q, gather(pool, table), lengths), *operands())
    assert [(declined.what, reason in declined.reason) for declined in rewritten.declined] == [("cache gather", True)]


def test_an_indexer_and_an_attention_may_gather_with_one_table():
    def function(q, pool, table, lengths, keys):
        scores = torch.einsum("bqhd,bkd->bqhk", q, keys[table].flatten(1, 2)).relu().sum(2)
        return attend(q, pool[table].flatten(1, 2), lengths), scores.topk(4).indices

    rewritten = check_rewrite(function, *operands(), torch.randn(PAGES, PAGE, 48))
    tables = [rewritten.calls(kind)[0]["block_table"] for kind in (IndexerTopk, MlaAttention)]
    assert tables[0] is not tables[1]


@pytest.mark.parametrize("swapped", [False, True])
def test_eight_bit_fields_are_lowered_only_where_the_format_has_them(swapped):
    def function(q, pool, table, slots, rows):
        codes, scales, _ = EncodeRows.overload(rows, None, formats.FP8_PAGE)
        fields = (pool[..., :48], pool[..., 48:]) if swapped else formats.values_and_scales(pool, formats.FP8_PAGE, 48)
        where, live = (slots // PAGE, slots % PAGE), slots[..., None] > 80
        for field, new in zip(fields, (codes, scales), strict=True):
            field[where] = torch.where(live, new, field[where])
        keys = DecodePages.overload(pool[table.flatten()], 48, formats.FP8_PAGE).view(2, -1, 48)
        return torch.einsum("bqhd,bkd->bqhk", q, keys).relu().sum(2).topk(4).values

    q, _, table, _ = operands()
    pool, slots = torch.zeros(PAGES, PAGE, 52, dtype=torch.uint8), torch.tensor([[78], [89]])
    rewritten = check_rewrite(function, q, pool, table, slots, torch.randn(2, 1, 48))
    assert rewritten.calls(IndexerTopk)[0]["cache_format"] == formats.FP8_PAGE
    assert [call["cache_format"] for call in rewritten.calls(KvUpdate)] == ([] if swapped else [formats.FP8_PAGE])
    assert any("not where the fp8_page format" in declined.reason for declined in rewritten.declined) == swapped


def assert_nothing_is_gathered(rewritten, indexers):
    attention = "sparse_attention" if indexers else "mla_attention"
    expected = {"kv_update": 2 + indexers, attention: 2} | ({"indexer_topk": indexers} if indexers else {})
    assert {op: count for op, count in rewritten.ops.items() if op != "moe"} == expected and not rewritten.declined
    nodes = rewritten.graphs[-1].nodes
    pools = {node.meta["example_value"].untyped_storage() for node in nodes if "_pools_" in node.name}
    for node in nodes:
        values = [source.meta.get("val", source.meta.get("example_value")) for source in node.all_input_nodes]
        if any(isinstance(value, torch.Tensor) and value.untyped_storage() in pools for value in values):
            assert "latentc" in str(node.target) or node.meta["val"].untyped_storage() in pools
    # Each group's slots are computed once, for all layers.
    assert len({call["slot_mapping"] for call in rewritten.calls(KvUpdate)}) == 1 + bool(indexers)


@pytest.mark.models
@quiet
@pytest.mark.parametrize(
    ("family", "indexers", "settings"),
    [("deepseek_v3", 0, {"one_buffer": True}), ("deepseek_v32", 2, {"indexer_page_size": 16}), ("hy_v4", 1, {})],
)
@pytest.mark.quick("deepseek_v32")
@pytest.mark.once
def test_steps_of_uneven_requests_run_on_paged_kernels(family, indexers, settings):
    model, histories = model_of(family, first_k_dense_replace=2), {}
    cache = latentc.PagedCache(model, 256, 48, page_size=8, **settings)
    for buffer in cache.buffers():
        buffer.fill_(torch.nan)
    for name in "ab":
        cache.add(name)
    rewritten = Rewritten(model.forward, options={"kernels": "interpret"})
    run_step(model, model, cache, histories, {"a": tokens(21, 0)})
    run_step(rewritten, model, cache, histories, {"a": tokens(1, 1), "b": tokens(3, 2)}, shape=(3, 3))
    assert_nothing_is_gathered(rewritten, indexers)


@pytest.mark.models
@quiet
@pytest.mark.slow
def test_a_compiled_forward_reserves_its_own_pages_in_one_graph():
    model = model_of("glm_moe_dsa", first_k_dense_replace=2)
    ids, mask = families.prompt(length=20, left_pad=5)
    mask, right = torch.nn.functional.pad(mask, (0, 12), value=1), solo_logits(model, ids[0, 5:].tolist())
    rewritten = Rewritten(model.forward)
    for _ in range(2):
        cache = latentc.PagedCache(model, 40, 32, page_size=4)
        for call, start, stop in [(model, 0, 14), (rewritten, 14, 17), (rewritten, 17, 20)]:
            positions = (mask.cumsum(1) - 1).clamp_min(0)[:, start:stop].clone()
            arguments = {"attention_mask": mask, "position_ids": positions} | families.cache_argument(model, cache)
            logits = call(ids[:, start:stop].clone(), **arguments).logits
            assert_logits(logits[0, -3:], right[stop - 8 : stop - 5])
        with pytest.raises(latentc.runtime.PoolFullError):
            rewritten(ids[:, 17:].clone(), **arguments)
        assert cache.get_seq_length() == 20
    # The call on a full pool finds no room ready, and takes a graph of its own to the error.
    assert len(rewritten.graphs) == 2
    assert_nothing_is_gathered(rewritten, indexers=1)


@pytest.mark.models
@quiet
@pytest.mark.slow
def test_steps_of_any_size_share_a_graph_with_symbolic_sizes():
    model, histories = model_of("deepseek_v32", num_hidden_layers=1), {}
    cache = latentc.PagedCache(model, 256, 48, page_size=8)
    replay = latentc.runtime.Replay(
        cache, lambda step, ids: model(ids, **step.inputs()).logits, [], backend=without_inductor
    )
    for name in range(4):
        cache.add(name)
    with latentc.record() as reports:
        for rows, width in [(2, 9), (3, 5), (4, 12)]:
            replay_step(replay, model, histories, {name: tokens(width - name, width + name) for name in range(rows)})
    assert [report.ops["kv_update"] for report in reports] == [2, 2] and not reports[1].declined
    assert "[33, 8, 32]" in str(reports[1])


@pytest.mark.models
@pytest.mark.parametrize("as_on_a_gpu", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_several_decode_steps_in_one_graph_cross_pages_without_asking_the_host_first(as_on_a_gpu):
    model, ids = model_of("deepseek_v3", num_hidden_layers=1), padded([tokens(12, 0)])
    cache = latentc.PagedCache(model, 12, 32, page_size=2)
    cache._rows.counts_in_graph = as_on_a_gpu
    arguments = families.cache_argument(model, cache)
    model(ids[:, :3], **arguments)
    rewritten = Rewritten(lambda three: torch.cat([model(one, **arguments).logits for one in three.split(1, 1)], 1))
    logits = torch.cat([rewritten(padded(three.tolist())) for three in ids[:, 3:].split(3, 1)], 1)
    assert_logits(logits[0], solo_logits(model, ids[0].tolist())[3:])
    assert len(rewritten.graphs) == 1 and "reserve_rows" not in str(rewritten)


@pytest.mark.models
@needs_latent
@pytest.mark.slow
def test_inductor_updates_eight_bit_pools_in_place():
    """One buffer holds two mutated views, and the rope part is bytes viewed as bf16: neither may cost a copy."""
    model = model_of("deepseek_v32", num_hidden_layers=1)
    settings = dict(page_size=8, one_buffer=True, fp8_attention=True, fp8_indexer=True)
    ours, eagers = (latentc.PagedCache(model, 1 << 16, 32, **settings) for _ in range(2))
    compiled, ids = torch.compile(model.forward, backend="latentc", fullgraph=True), padded([tokens(18, 0)])
    with latentc.record() as reports:
        for cache in (ours, eagers):
            model(ids[:, :14], **families.cache_argument(model, cache))
        for part in ids[:, 14:].split(1, 1):
            with torch.profiler.profile(profile_memory=True) as profile:
                logits = compiled(torch.tensor(part.tolist()), **families.cache_argument(model, ours)).logits
            assert_logits(logits, model(part, **families.cache_argument(model, eagers)).logits)
    assert [report.ops for report in reports] == [{"kv_update": 2, "indexer_topk": 1, "sparse_attention": 1}]
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < min(b.nbytes for b in ours.buffers()) // 4


@pytest.mark.models
@pytest.mark.once
@quiet
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(without_inductor, id="passes"),
        pytest.param("latentc", marks=pytest.mark.slow),
    ],
)
def test_a_sparse_models_forward_lowers_whole_with_dynamic_sizes(backend):
    model, history = model_of("deepseek_v32", num_hidden_layers=1), tokens(18, 0)
    cache = families.cache_argument(model, latentc.PagedCache(model, 128, 32, page_size=8))
    model(padded([history[:11]]), **cache)
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    with latentc.record() as reports:
        logits = [compiled(padded([part]), **cache).logits[0] for part in (history[11:16], history[16:])]
    assert_logits(torch.cat(logits), solo_logits(model, history)[11:])
    ops = {"kv_update": 2, "indexer_topk": 1, "sparse_attention": 1}
    assert [(report.ops, report.declined) for report in reports] == [(ops, [])]

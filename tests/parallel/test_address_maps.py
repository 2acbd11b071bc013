"""The address arithmetic of every parallel mode, in one process."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latentc.ir.shards import merge_ranks
from latentc.runtime import AttentionBuilder, Batch, IndexerBuilder
from latentc.runtime.parallel import ShardedBuilder, Sharding, TokenPlan
from tests.cases import NAN

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
RANKS, INTERLEAVES = st.integers(1, 8), st.sampled_from([1, 2, 3, 4])
# Each request's cached and new tokens.
REQUESTS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 25)), min_size=1, max_size=4)


def batch_of(requests, block_size, table=None, padding=0):
    cached, new = torch.tensor(requests).T
    columns = int((cached + new).max()) // block_size + 1
    table = torch.randperm(len(requests) * columns).view(-1, columns) + 1 if table is None else torch.tensor(table)
    return Batch.ragged(new, cached + new, table, block_size, int(new.sum()) + padding)


def test_worked_example_of_a_sharded_cache():
    batch, shardings = batch_of([(0, 11)], 8, [[5, 2]]), [Sharding(2, rank, 2) for rank in range(2)]
    assert shardings[0].owner(batch.positions).tolist() == [0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1]
    assert [ShardedBuilder(4, sharding).slots(batch).tolist() for sharding in shardings] == [
        [20, 21, -1, -1, 22, 23, -1, -1, 8, 9, -1],
        [-1, -1, 20, 21, -1, -1, 22, 23, -1, -1, 8],
    ]
    assert IndexerBuilder(4).block_table(batch).tolist() == [[10, 11, 4, 5]]
    assert IndexerBuilder(4).slots(batch).tolist() == [40, 41, 42, 43, 44, 45, 46, 47, 16, 17, 18]
    assert [int(sharding.length(batch.seq_lens)) for sharding in shardings] == [6, 5]
    selected = [sharding.select(torch.tensor([10, 1, 6, 8])).tolist() for sharding in shardings]
    assert selected == [[1, 4, -1, -1], [4, 2, -1, -1]]


def test_worked_example_of_head_and_tail_chunks():
    plan = TokenPlan.head_and_tail(batch_of([(2, 1), (0, 7)], 8), 2, 0, decodes=1)
    slots = torch.tensor([50, *range(8, 15)])
    assert plan.tokens.tolist() == [[0, 1, 2, 7, -1], [0, 3, 4, 5, 6]]
    assert plan.ordered_slots(slots).tolist() == [50, 8, 9, 14, -1, -1, 10, 11, 12, 13]
    assert plan.written_slots(slots).tolist() == [50, 8, 9, 14, -1, 10, 11, 12, 13]
    assert plan.restoring_order().tolist() == [0, 1, 2, 6, 7, 8, 9, 3]
    assert plan.batch.seq_lens.tolist() == [3, 2, 7]


def test_worked_example_of_the_sparse_token_split():
    parts = [TokenPlan.contiguous(batch_of([(8, 2), (0, 5)], 8), 2, rank).batch for rank in range(2)]
    assert [part.query_start_loc[1:].tolist() for part in parts] == [[2, 4], [0, 3]]
    assert [part.seq_lens.tolist() for part in parts] == [[10, 2], [0, 5]]


def test_a_one_token_prefill_is_not_a_decode():
    plan = TokenPlan.head_and_tail(batch_of([(5, 1), (9, 1)], 8), 2, 1, decodes=1)
    assert (plan.decodes, plan.tokens.tolist()) == (1, [[0, 1], [0, -1]])


def test_each_draft_token_has_its_own_local_bound():
    key_end = AttentionBuilder(8).key_end(batch_of([(5, 3)], 8))
    assert [Sharding(2, rank).length(key_end).tolist() for rank in range(2)] == [[3, 4, 4], [3, 3, 4]]


def test_the_merge_is_in_natural_logs_and_skips_empty_ranks():
    outs = torch.tensor([[0.0, NAN], [4.0, NAN], [NAN, NAN]])[..., None]
    lses = torch.tensor([[0.0, -math.inf], [math.log(3), math.inf], [math.inf, -math.inf]])
    out, lse = merge_ranks(outs, lses)
    assert out[:, 0].tolist() == pytest.approx([3.0, 0.0])
    assert lse.tolist() == pytest.approx([math.log(4), -math.inf])


def test_the_merge_stays_an_average_beside_a_huge_bias():
    assert merge_ranks(torch.tensor([[2.0], [4.0]]), torch.full((2,), -1e9))[0].tolist() == [3.0]


@quick
@given(RANKS, INTERLEAVES, st.integers(0, 70), st.lists(st.integers(-1, 70), min_size=1, max_size=9))
def test_sharding_deals_out_positions_in_turn(ranks, interleave, length, picks):
    dealt = [[] for _ in range(ranks)]
    for run, first in enumerate(range(0, 72, interleave)):
        dealt[run % ranks] += range(first, first + interleave)
    for rank, held in enumerate(dealt):
        sharding, positions = Sharding(ranks, rank, interleave), torch.tensor(held)
        assert (sharding.owner(positions) == rank).all()
        assert sharding.row(positions).tolist() == list(range(len(held)))
        assert sharding.position(torch.arange(len(held))).tolist() == held
        assert sharding.length(torch.tensor(length)) == sum(position < length for position in held)
        rows = [held.index(pick) for pick in picks if pick in held]
        assert sharding.select(torch.tensor(picks)).tolist() == rows + [-1] * (len(picks) - len(rows))


@quick
@given(RANKS, INTERLEAVES, st.sampled_from([1, 2]), REQUESTS)
def test_a_token_has_one_latent_slot_and_a_replicated_indexer_slot(ranks, interleave, split, requests):
    page = 2 * interleave
    batch = batch_of(requests, page * ranks, padding=2)
    table, real, position = batch.block_table, batch.real_tokens(), batch.positions
    sequence = batch.token_sequences()
    slots = torch.stack([ShardedBuilder(page, Sharding(ranks, r, interleave)).slots(batch) for r in range(ranks)])
    row = position // (interleave * ranks) * interleave + position % interleave
    owns = real & (position // interleave % ranks == torch.arange(ranks)[:, None])
    assert torch.equal(slots, (table[sequence, position // (page * ranks)] * page + row % page).where(owns, -1))

    # The replicated table, for blocks that are cut into `split` kernel blocks.
    kernel_table = (table[:, :, None] * split + torch.arange(split)).flatten(1)
    column = torch.arange(table.shape[1] * ranks * split)
    entry = kernel_table[:, column // (ranks * split) * split + column % split]
    replicated = ((entry // split) * ranks + column // split % ranks) * split + entry % split
    indexer, size = IndexerBuilder(page // split), page // split
    assert torch.equal(indexer.block_table(batch).long(), replicated.where(batch.seq_lens[:, None] > 0, 0))
    assert torch.equal(
        indexer.slots(batch), (replicated[sequence, position // size] * size + position % size).where(real, -1)
    )


@quick
@given(RANKS, REQUESTS, st.integers(0, 4), st.booleans())
def test_a_split_computes_and_writes_every_token_once(ranks, requests, decodes, contiguous):
    batch, builder = batch_of(requests, 4, padding=3), AttentionBuilder(4)
    decodes = 0 if contiguous else min(decodes, len(requests))
    plans = [
        TokenPlan.contiguous(batch, ranks, rank) if contiguous else TokenPlan.head_and_tail(batch, ranks, rank, decodes)
        for rank in range(ranks)
    ]
    slots, real = builder.slots(batch), batch.real_tokens()
    for plan in plans:
        plan.batch.check()
        mine = plan.tokens[plan.rank] >= 0
        assert torch.equal(plan.batch.real_tokens(), mine)
        assert torch.equal(builder.slots(plan.batch), plan.take(slots).where(mine, -1))
        assert torch.equal(builder.key_end(plan.batch), plan.take(builder.key_end(batch)))
        for mapping in (plan.ordered_slots(slots), plan.written_slots(slots)):
            assert sorted(mapping[mapping >= 0].tolist()) == sorted(slots[real].tolist())
    everyone = torch.cat([plan.take(slots) for plan in plans])
    assert torch.equal(everyone[plans[0].restoring_order()[real]], slots[real])


@pytest.mark.parametrize("ranks", range(1, 9))
def test_head_and_tail_chunks_balance_causal_work(ranks):
    batch = batch_of([(7, 6 * ranks)], 4)
    assert len({int(TokenPlan.head_and_tail(batch, ranks, r).batch.positions.sum()) for r in range(ranks)}) == 1


def test_bad_arguments():
    with pytest.raises(ValueError, match="not a multiple of interleave=3"):
        ShardedBuilder(4, Sharding(2, 0, 3))
    with pytest.raises(ValueError, match="interleave is 0"):
        Sharding(2, 0, 0)
    with pytest.raises(ValueError, match="decodes is 2, but the batch has 1"):
        TokenPlan.head_and_tail(batch_of([(0, 4)], 4), 2, 0, decodes=2)
    with pytest.raises(ValueError, match="the whole batch has 4 tokens"):
        TokenPlan.contiguous(batch_of([(0, 4)], 4), 2, 0).take(torch.zeros(3))

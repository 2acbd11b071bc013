"""Attention across ranks through the direct ops. One process, with ordinary builders, gives the right result."""

import dataclasses
import itertools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import latentc
from latentc.ir import formats
from latentc.runtime import AttentionBuilder, Batch, IndexerBuilder
from latentc.runtime.parallel import DecodeContext, TokenSplit, measure_traffic, shard_heads
from tests.cases import NAN
from tests.parallel.world import on_ranks

ops = latentc.ops
HEADS, LATENT, ROPE, PAGE, BLOCK, TOP_K, SCALE = 4, 32, 16, 12, 48, 6, 0.2
# Each request's cached and new tokens: a decode, drafts, a request shorter than the ranks, and prefills.
MIXED = [(70, 1), (41, 3), (0, 1), (9, 22), (0, 5)]


@dataclasses.dataclass
class Tokens:
    """What a layer computes for each token before attention."""

    latent: torch.Tensor
    rope: torch.Tensor
    index_key: torch.Tensor
    q: torch.Tensor
    q_rope: torch.Tensor
    index_q: torch.Tensor
    index_weights: torch.Tensor

    @classmethod
    def random(cls, count, device):
        shapes = [(LATENT,), (ROPE,), (16,), (HEADS, 24), (HEADS, ROPE), (16, 16), (16,)]
        return cls(*(torch.randn(count, *shape).to(device) for shape in shapes))

    def map(self, change):
        return Tokens(*map(change, vars(self).values()))


class Layer:
    """One rank's caches, full of NaN at first."""

    def __init__(self, problem, builder=None, indexer=None):
        self.builder, self.indexer = builder or AttentionBuilder(PAGE), indexer or IndexerBuilder(PAGE)
        self.weights, self.fp8 = problem.weights, problem.fp8
        self.format = {"cache_format": formats.FP8_ROW if self.fp8 else formats.PLAIN}
        self.index_format = {"cache_format": formats.FP8_PAGE if self.fp8 else formats.PLAIN}

        def pool(builder, width, in_bytes):
            shape = 20 * builder.pages_per_block(BLOCK), PAGE, in_bytes if self.fp8 else width
            return torch.full(
                shape, 255 if self.fp8 else NAN, dtype=torch.uint8 if self.fp8 else None, device=problem.device
            )

        self.caches = pool(self.builder, LATENT, LATENT + 4), pool(self.builder, ROPE, 2 * ROPE)
        self.index_cache = pool(self.indexer, 16, 20)
        self.write(problem.past, problem.past_batch)

    def write(self, tokens, batch, order=lambda slots: slots):
        ops.kv_update(*self.caches, tokens.latent, tokens.rope, order(self.builder.slots(batch)), **self.format)
        ops.kv_update(
            self.index_cache, None, tokens.index_key, None, order(self.indexer.slots(batch)), **self.index_format
        )

    def select(self, tokens, batch):
        addressing = self.indexer.build(batch).addressing() | self.index_format
        return ops.indexer_topk(
            tokens.index_q[None], tokens.index_weights[None], self.index_cache, TOP_K, **addressing
        )[1]

    def attend(self, tokens, batch, sparse, caches=None, **addressing):
        given = self.builder.build(batch).addressing() | addressing | self.weights | self.format
        given |= {"indices": self.select(tokens, batch)} if sparse else {}
        attention = ops.sparse_attention if sparse else ops.mla_attention
        return attention(tokens.q[None], tokens.q_rope[None], *(caches or self.caches), SCALE, **given)[0][0]

    def attend_across(self, context, tokens, batch, sparse):
        given = self.weights | self.format | {"indices": self.select(tokens, batch) if sparse else None}
        metadata = self.builder.build(batch)
        return context.attend(tokens.q[None], tokens.q_rope[None], *self.caches, SCALE, metadata, **given)[0][0]


class Problem:
    def __init__(self, mesh, requests=MIXED, fp8=False):
        self.device, self.fp8 = mesh.device_type, fp8
        cached, new = torch.tensor(requests, device=self.device).T
        table = (torch.randperm(19) + 1)[: 2 * len(requests)].view(-1, 2).to(self.device)
        self.past_batch = Batch.ragged(cached, cached, table, BLOCK, int(cached.sum()))
        self.batch = Batch.ragged(new, cached + new, table, BLOCK, int(new.sum()) + 1)
        self.past, self.new = (
            Tokens.random(len(batch.positions), self.device) for batch in (self.past_batch, self.batch)
        )
        weights = {"key_weight": (HEADS, 24, LATENT), "value_weight": (HEADS, 20, LATENT), "sinks": (HEADS,)}
        self.weights = {name: (torch.randn(shape) / 4).to(self.device) for name, shape in weights.items()}

    def layer(self, *builders):
        layer = Layer(self, *builders)
        layer.write(self.new, self.batch)
        return layer

    def want(self, sparse):
        return self.layer().attend(self.new, self.batch, sparse)


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4)


@on_ranks(2, 4, gpu=True)
def test_a_sharded_cache(mesh):
    for interleave, sparse, fp8 in [(1, False, False), (3, True, False), (4, False, True), (12, True, True)]:
        problem, context = Problem(mesh, fp8=fp8), DecodeContext(mesh, interleave)
        layer = problem.layer(context.builder(PAGE))
        assert_close(layer.attend_across(context, problem.new, problem.batch, sparse), problem.want(sparse))
        assert layer.caches[0].numel() * mesh.size() == problem.layer().caches[0].numel()


@pytest.mark.parametrize("sparse", [False, True])
@on_ranks(2, 4, gpu=True)
def test_a_sharded_cache_on_ranks_with_their_own_heads(mesh, sparse):
    problem, context = Problem(mesh), DecodeContext(mesh, 2)
    layer, new, batch = problem.layer(context.builder(PAGE)), problem.new, problem.batch
    given = {name: shard_heads(weight, mesh, 0) for name, weight in problem.weights.items()}
    given["indices"] = layer.select(new, batch) if sparse else None
    queries = (shard_heads(q[None], mesh, 2) for q in (new.q, new.q_rope))
    out, _ = context.attend(*queries, *layer.caches, SCALE, layer.builder.build(batch), own_heads=True, **given)
    assert_close(out[0], shard_heads(problem.want(sparse), mesh, 1))


@pytest.mark.parametrize(
    ("request_", "want"), [((1, 1), [0.5]), ((5, 3), [2.5, 3.0, 3.5])], ids=["empty ranks", "drafts"]
)
@on_ranks(2, 4)
def test_a_zero_query_averages_the_visible_positions(mesh, request_, want):
    problem, context = Problem(mesh, [request_]), DecodeContext(mesh)
    for tokens, batch in ((problem.past, problem.past_batch), (problem.new, problem.batch)):
        tokens.latent[:] = batch.positions[:, None]
        tokens.q, tokens.q_rope = torch.zeros(len(tokens.q), HEADS, LATENT), 0 * tokens.q_rope
    problem.weights = {}
    out = problem.layer(context.builder(PAGE)).attend_across(context, problem.new, problem.batch, sparse=False)
    assert out[:, 0, 0].tolist() == pytest.approx([*want, 0.0])


@on_ranks(2)
def test_tied_scores_and_winners_that_are_all_on_one_rank(mesh):
    for interleave in (1, 12):
        problem, context = Problem(mesh), DecodeContext(mesh, interleave)
        problem.new.index_weights.zero_()
        layer = problem.layer(context.builder(PAGE))
        assert layer.select(problem.new, problem.batch)[0, 0].tolist() == list(range(TOP_K))
        assert_close(layer.attend_across(context, problem.new, problem.batch, True), problem.want(True))


@on_ranks(2, 4)
def test_control_an_indexer_with_the_attentions_local_addresses_is_wrong(mesh):
    problem, context = Problem(mesh, [(20, 1)]), DecodeContext(mesh)

    def error(indexer):
        layer = problem.layer(context.builder(PAGE), indexer)
        layer.index_cache.nan_to_num_(0.0)
        return (layer.attend_across(context, problem.new, problem.batch, True) - problem.want(True)).abs().max()

    class Borrowing(IndexerBuilder):
        def slots(self, batch):
            return context.builder(PAGE).slots(batch)

    assert error(IndexerBuilder(PAGE)) < 1e-4
    assert error(Borrowing(PAGE)) > 0.1


def split_step(problem, split, layer):
    """Computes this rank's tokens only, and stores everyone's keys."""
    mine = problem.new.map(split.plan.take)
    layer.write(mine.map(split.gather), problem.batch, split.plan.written_slots)
    return mine


@on_ranks(2, 4, gpu=True)
def test_prefill_context_parallelism(mesh):
    for sparse, fp8 in [(False, False), (True, True)]:
        problem = Problem(mesh, fp8=fp8)
        split, layer = TokenSplit.for_prefill(mesh, problem.batch, decodes=2), Layer(problem)
        mine = split_step(problem, split, layer)
        assert len(mine.q) < len(problem.new.q) * 0.75
        assert_close(split.restore(layer.attend(mine, split.plan.batch, sparse)), problem.want(sparse))
        torch.testing.assert_close(layer.caches, problem.layer().caches, atol=0, rtol=0, equal_nan=True)


@on_ranks(2, 4, gpu=True)
def test_prefill_context_parallelism_on_the_ranks_that_shard_the_cache(mesh):
    for sparse, fp8 in itertools.product([False, True], repeat=2):
        problem, context = Problem(mesh, fp8=fp8), DecodeContext(mesh, 2)
        split, layer = TokenSplit.for_prefill(mesh, problem.batch, decodes=2), Layer(problem, context.builder(PAGE))
        mine = split_step(problem, split, layer)
        joined = context.join(*layer.caches, layer.builder.build(problem.batch))
        out = layer.attend(mine, split.plan.batch, sparse, joined, block_table=split.plan.requests[:, None])
        assert_close(split.restore(out), problem.want(sparse))


@on_ranks(4)
def test_prefill_and_decode_context_parallelism_on_a_grid(mesh):
    grid = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("prefill", "decode"))
    for sparse in (False, True):
        problem, context = Problem(mesh), DecodeContext(grid["decode"], 3)
        split = TokenSplit.for_prefill(grid["prefill"], problem.batch, decodes=2)
        layer = Layer(problem, context.builder(PAGE))
        out = layer.attend_across(context, split_step(problem, split, layer), split.plan.batch, sparse)
        assert_close(split.restore(out), problem.want(sparse))


@on_ranks(2, 4, gpu=True)
def test_sparse_attention_split_by_token_over_tensor_parallel_ranks(mesh):
    for requests in (MIXED, [(30, 1)]):
        problem = Problem(mesh, requests)
        split, layer = TokenSplit.for_sparse_attention(mesh, problem.batch), Layer(problem)
        mine = split_step(problem, split, layer)
        mine.q, mine.q_rope = (
            split.heads_to_tokens(shard_heads(q, mesh, 1)) for q in (problem.new.q, problem.new.q_rope)
        )
        out = layer.attend(mine, split.plan.batch, sparse=True)
        assert_close(split.restore(out), problem.want(True))
        assert_close(split.tokens_to_heads(out), shard_heads(problem.want(True), mesh, 1))


@on_ranks(2, 4)
def test_bytes_sent(mesh):
    problem, context, others = Problem(mesh), DecodeContext(mesh), mesh.size() - 1
    layer, split = problem.layer(context.builder(PAGE)), TokenSplit.for_prefill(mesh, problem.batch, decodes=2)
    with measure_traffic() as sent:
        layer.attend_across(context, problem.new, problem.batch, sparse=False)
    assert sent == {"all_gather": others * len(problem.new.q) * HEADS * (20 * 4 + 4)}
    with measure_traffic() as sent:
        split.gather(split.plan.take(problem.new.latent))
    assert sent == {"all_gather": others * (split.plan.tokens.shape[1] - 4) * LATENT * 4}

"""The fragments in docs/parallelism.md run on two ranks, and give one process's results."""

import torch

import latentc
from latentc import runtime
from latentc.runtime import parallel
from tests import families
from tests.parallel.world import on_ranks
from tests.test_docs import examples

PAGE, TOKENS = 16, 40


def run(marker, mesh, **names):
    (code,) = [example for example in examples("docs/parallelism.md") if marker in example]
    names = vars(runtime) | vars(parallel) | names | dict(latentc=latentc, mesh=mesh)
    exec(code, names)
    return names


@on_ranks(2)
def test_experts(mesh):
    hidden, ids, weights = torch.randn(5, 16), torch.randint(4, (5, 2)), torch.rand(5, 2)
    matrices = dict(gate=torch.randn(4, 8, 16), up=torch.randn(4, 8, 16), down=torch.randn(4, 16, 8))
    got = run("ops.moe(", mesh, hidden=hidden, expert_ids=ids, expert_weights=weights, **matrices)["out"]
    torch.testing.assert_close(got, latentc.ops.moe(hidden, ids, weights, *matrices.values()), atol=1e-4, rtol=1e-4)
    run("set_policy(", mesh)
    methods = [parallel.method_for(mesh, tokens, 2, False) for tokens in (255, 256)]
    parallel.set_policy(mesh, parallel.Policy())
    assert methods == ["all_gather", "all_to_all"]


@on_ranks(2)
def test_the_sharded_cache(mesh):
    model, (ids, _) = families.build("minicpm3", num_hidden_layers=1), families.prompt(1)
    cache = run("ShardedCache(", mesh, model=model, ShardedCache=latentc.ShardedCache)["cache"]
    torch.testing.assert_close(model(ids, **families.cache_argument(model, cache)).logits, model(ids).logits)


@on_ranks(2)
def test_attention(mesh):
    hidden = torch.randn(TOKENS + 2, 5, 24)

    def project(rows):
        return rows[:, :4, :16], rows[:, :4, 16:], rows[:, 4, :16], rows[:, 4, 16:]

    def empty():
        return dict(latent_cache=torch.zeros(12, PAGE, 16), rope_cache=torch.zeros(12, PAGE, 8), scale=0.2)

    lengths, builder = torch.tensor([1, 1, TOKENS]), runtime.AttentionBuilder(PAGE)
    batch = runtime.Batch.ragged(lengths, lengths, torch.arange(6).view(3, 2), 2 * PAGE, len(hidden))
    (q, q_rope, latent, rope), whole = project(hidden), empty()
    latentc.ops.kv_update(whole["latent_cache"], whole["rope_cache"], latent, rope, builder.slots(batch))
    want = latentc.ops.mla_attention(q[None], q_rope[None], **whole, **builder.build(batch).addressing())[0]

    split = run("TokenSplit.", mesh, batch=batch, builder=builder, project=project, hidden=hidden, **empty())
    torch.testing.assert_close(split["out"], want[0])
    every_key = torch.arange(TOKENS).expand(1, len(hidden), -1)
    given = dict(q=q[None], q_rope=q_rope[None], latent=latent, rope=rope, top_k=every_key, **empty())
    torch.testing.assert_close(run("DecodeContext(", mesh, batch=batch, page_size=PAGE, **given)["out"], want)

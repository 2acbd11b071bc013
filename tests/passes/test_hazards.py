"""Ways in which compilers of such models are known to break. Those of the kernels are in tests/kernels."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import latentc
from latentc.ir.attention import merge_partials
from latentc.ir.shards import Sharding, merge_ranks
from latentc.testing import Rewritten, check_rewrite
from tests.cases import assert_attention, attention_case
from tests.passes import strangers
from tests.passes.programs import NOPE, ROPE, B, causal, operands, sdpa

TOKENS, TOP_K = 40, 8


def rotate(x, adjacent):
    """`x` is `[batch, ..., tokens, ROPE]`."""
    angles = torch.arange(TOKENS)[:, None] * 10.0 ** -torch.arange(ROPE // 2)
    a, b = (x[..., ::2], x[..., 1::2]) if adjacent else x.chunk(2, -1)
    parts = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()]
    return torch.stack(parts, -1).flatten(-2) if adjacent else torch.cat(parts, -1)


def test_attention_and_indexer_each_keep_their_own_rope_pairing():
    def layer(main, indexer, index_q, index_key, index_cache, rope_cache, q, latent, rope, weight):
        index_cache[:, :TOKENS], rope_cache[:, :TOKENS] = rotate(index_key, indexer), rotate(rope, main)
        scores = (rotate(index_q, indexer) @ index_cache[:, None, :TOKENS].mT).relu().sum(1)
        picks = scores.masked_fill(~causal(TOKENS, TOKENS), -torch.inf).topk(TOP_K).indices
        mask = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, picks, True) & causal(TOKENS, TOKENS)
        q = torch.cat([q[..., :NOPE], rotate(q[..., NOPE:], main)], -1)
        return sdpa(q, latent, rope_cache[:, :TOKENS], weight, mask[:, None]), picks[:, TOP_K:].sort().values

    indexing = torch.randn(B, 24, TOKENS, ROPE), torch.randn(B, TOKENS, ROPE)
    args = *indexing, torch.zeros(B, 48, ROPE), torch.zeros(B, 48, ROPE), *operands(B, TOKENS, TOKENS)
    results = {}
    for pairings in itertools.product([False, True], repeat=2):
        rewritten = check_rewrite(layer, *pairings, *args)
        assert rewritten.ops == {"kv_update": 2, "indexer_topk": 1, "sparse_attention": 1}
        results[pairings] = rewritten(*pairings, *args)
    for (one, (out, picks)), (other, (other_out, other_picks)) in itertools.combinations(results.items(), 2):
        assert (out - other_out).abs().max() > 0.1
        assert torch.equal(picks, other_picks) == (one[1] == other[1])


@pytest.mark.slow
def test_depth_adds_no_kernels_and_no_graphs():
    def compiled(depth):
        layers = [strangers.StoredMask() for _ in range(depth)]
        rewritten = Rewritten(lambda x: [layer(x, 3) for layer in layers])
        rewritten(torch.randn(2, 1, strangers.SIZE))
        assert rewritten.ops == {"kv_update": depth, "mla_attention": depth}
        return [
            {kernel for rewrite in report.rewrites for kernel in rewrite.preview.kernels()}
            for report in rewritten.reports
        ]

    shallow = compiled(2)
    assert len(shallow) == 1 and shallow[0] and compiled(8) == shallow


def test_partial_results_merge_alike_at_any_strides():
    whole, part, lses = torch.randn(5, 4, 128), torch.randn(5, 4, 192)[..., :128], torch.randn(5, 4, 2).unbind(-1)
    want = merge_partials(whole, lses[0].contiguous(), part.contiguous(), lses[1].contiguous())
    torch.testing.assert_close(merge_partials(whole, lses[0], part, lses[1]), want)
    strided = torch.stack([F.pad(whole, (0, 64)), F.pad(part, (0, 64))])[..., :128]
    torch.testing.assert_close(merge_ranks(strided, torch.stack(lses)), want)


USUAL = dict(drafts=1, k=4, scale=0.2, page=4, dtype="float32", rank=0)
CHANGES = [{}, {"drafts": 2}, {"k": 5}, {"scale": 0.3}, {"page": 8}, {"dtype": "bfloat16"}, {"rank": 1}]


def comes_from_the_cache(drafts, k, scale, page, dtype, rank):
    """Compiles and checks one step."""

    def step(q, weights, pool, table, lengths):
        end = Sharding(2, rank).length(lengths)
        _, indices = latentc.ops.indexer_topk(q, weights, pool, k, block_table=table[0], key_end=end)
        return latentc.ops.sparse_attention(q, None, pool, None, scale, indices, block_table=table[1], key_end=end)

    q, pool = (torch.randn(shape, dtype=getattr(torch, dtype)) for shape in [(2, drafts, 4, 16), (4, page, 16)])
    args = q, torch.randn(2, drafts, 4), pool, torch.randint(4, (2, 2, 2)), torch.tensor([[15], [3]])
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(step, backend="latentc")(*args), step(*args), atol=0, rtol=0)
    return bool(counters["inductor"]["fxgraph_cache_hit"])


@pytest.mark.slow
def test_inductors_cache_tells_configurations_apart_across_processes(tmp_path):
    def in_a_new_process(changes):
        script = "from tests.passes.test_hazards import *\n"
        script += f"print(json.dumps([comes_from_the_cache(**USUAL | change) for change in {changes}]))"
        root, env = Path(__file__).parents[2], os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=root, env=env))

    assert in_a_new_process(CHANGES[:1]) == [False]
    assert in_a_new_process(CHANGES[::-1]) == [False] * (len(CHANGES) - 1) + [True]


@pytest.mark.gpu
def test_an_op_whose_kernels_were_never_built_can_be_captured(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    # No other test has these widths, so that this process has not built the kernels either.
    op, want = attention_case(lengths=(900, 5), latent=48, rope=32, heads=3, dtype=torch.bfloat16)
    arguments = vars(op) | {name: tensor.cuda() for name, tensor in op.tensors().items()}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = op.overload(**arguments)
    graph.replay()
    assert any(tmp_path.glob("*/*.cubin"))
    assert_attention([tensor.cpu() for tensor in result], want, torch.bfloat16)

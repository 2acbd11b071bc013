"""An index that eager rejects raises after a rewrite too."""

import math

import pytest
import torch

from latentc.ir.index_checks import CheckIndices
from latentc.testing import Rewritten
from tests.passes.programs import LATENT, B, Q, S, assert_matches, cases, operands, sdpa
from tests.passes.test_sparse import INDEXER, MASKS, SPARSE, K, by_matmul, indexer_operands, true_at

OUT_OF_RANGE = "the index of a scatter holds"


def selecting(mask):
    return lambda indices, *args: sdpa(*args, mask(indices))


def with_index(index, device="cpu"):
    indices = torch.randint(S, (B, Q, K), device=device)
    indices[1, 2, 0] = index
    return indices


@pytest.mark.parametrize("mask", cases(MASKS, ["true at indices"]))
def test_a_selection_raises_where_its_scatter_does(mask):
    attend, args = selecting(mask), operands()
    rewritten = assert_matches(attend, with_index(0), *args, ops=SPARSE)
    for indices in map(with_index, (-2, -1, S - 1, S, S + 1, 2**32)):
        try:
            want = attend(indices, *args)
        except RuntimeError:
            with pytest.raises(ValueError, match=OUT_OF_RANGE):
                rewritten(indices, *args)
        else:
            torch.testing.assert_close(rewritten(indices, *args), want, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("device", "options"),
    [pytest.param("cpu", {}, marks=pytest.mark.slow), pytest.param("cuda", {"check": True}, marks=pytest.mark.gpu)],
)
def test_inductor_keeps_the_check(device, options):
    def attend(indices, *args):
        return sdpa(*args, indices.new_zeros((B, Q, S), dtype=torch.bool).scatter(-1, indices, True)[:, None])

    compiled, args = torch.compile(attend, backend="latentc", options=options), [x.to(device) for x in operands()]
    compiled(with_index(0, device), *args)
    with pytest.raises(ValueError, match=OUT_OF_RANGE):
        compiled(with_index(S, device), *args)


def sent_to_a_spare_column(indices):
    safe = torch.where(indices.ge(0) & indices.lt(S), indices, S)
    return torch.zeros(B, Q, S + 1, dtype=torch.bool).scatter(-1, safe.long(), True)[:, None, :, :S]


@pytest.mark.slow
def test_indices_that_the_model_guards_need_no_check():
    rewritten = assert_matches(selecting(sent_to_a_spare_column), with_index(99).int(), *operands(), ops=SPARSE)
    assert not rewritten.calls(CheckIndices)


@pytest.mark.slow
def test_an_indexer_over_more_keys_than_the_attention_is_checked():
    def layer(bonus, q, keys, weights, *attention):
        return sdpa(*attention, true_at((by_matmul(q, keys, weights) + bonus).topk(K).indices))

    args = *indexer_operands(S), *operands()
    assert not assert_matches(layer, torch.zeros(S), *args, ops=INDEXER | SPARSE).calls(CheckIndices)
    torch.compiler.reset()
    with pytest.raises(ValueError, match=OUT_OF_RANGE):
        Rewritten(layer)(torch.arange(S + 1) * 1e3, *indexer_operands(S + 1), *operands())


@pytest.mark.slow
def test_a_top_k_of_more_than_there_are_keys_raises_in_a_dynamic_graph():
    rewritten = Rewritten(
        lambda *args: by_matmul(*args).masked_fill(args[1][:, None, :, 0] > 1, -math.inf).topk(6), dynamic=True
    )
    rewritten(*indexer_operands(S))
    assert rewritten.ops == INDEXER
    with pytest.raises(RuntimeError, match="k"):
        rewritten(*indexer_operands(5))


@pytest.mark.slow
def test_a_scatter_that_is_fused_into_a_cache_write_is_checked():
    def layer(slot, new, q, latent, *rest):
        row = torch.zeros_like(new).scatter_add(1, slot.expand_as(new), new * 2)
        return sdpa(q, latent.index_copy_(1, torch.arange(1), row), *rest)

    args = torch.randn(B, 1, LATENT), *operands()
    rewritten = assert_matches(layer, torch.tensor(0), *args, ops={"kv_update": 1, "mla_attention": 1})
    assert not rewritten.aten_ops["scatter_add"]
    with pytest.raises(ValueError, match=OUT_OF_RANGE):
        rewritten(torch.tensor(1), *args)

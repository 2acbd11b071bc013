"""Whole hand-written modules. The first is in the style of DeepSeek's own inference code."""

import copy
import math

import pytest
import torch
from torch import nn

from latentc.ir.reader import Reader
from latentc.testing import Rewritten
from tests.passes import strangers

SIZE, HEADS, LATENT, NOPE, ROPE, VALUE, INDEX_HEADS, INDEX_WIDTH = 40, 4, 32, 16, 8, 24, 16, 12


class Layer(nn.Module):
    def __init__(self, absorb, top_k):
        super().__init__()
        self.absorb, self.top_k = absorb, top_k
        self.query = nn.Linear(SIZE, HEADS * (NOPE + ROPE))
        self.down = nn.Linear(SIZE, LATENT + ROPE)
        self.up = nn.Linear(LATENT, HEADS * (NOPE + VALUE), bias=False)
        self.index = nn.Linear(SIZE, (INDEX_HEADS + 1) * INDEX_WIDTH + INDEX_HEADS)
        self.latents, self.ropes, self.keys = (nn.Buffer(torch.zeros(4, 64, w)) for w in (LATENT, ROPE, INDEX_WIDTH))

    def forward(self, x, start):
        batch, tokens, _ = x.shape
        end = start + tokens
        q, q_rope = (3 * self.query(x)).view(batch, tokens, HEADS, -1).split([NOPE, ROPE], -1)
        latent, rope = self.down(x).split([LATENT, ROPE], -1)
        self.latents[:batch, start:end] = nn.functional.rms_norm(latent, (LATENT,))
        self.ropes[:batch, start:end] = rope
        latents, ropes = self.latents[:batch, :end], self.ropes[:batch, :end]
        mask = torch.full((tokens, end), -math.inf).triu_(start + 1)
        if self.top_k:
            mask = self.select(x, start, mask) + mask
        if self.absorb:
            up = self.up.weight.view(HEADS, -1, LATENT)
            content = torch.einsum("bshc,btc->bsht", torch.einsum("bshd,hdc->bshc", q, up[:, :NOPE]), latents)
        else:
            key, value = self.up(latents).view(batch, end, HEADS, -1).split([NOPE, VALUE], -1)
            content = torch.einsum("bshd,bthd->bsht", q, key)
        scores = (content + torch.einsum("bshr,btr->bsht", q_rope, ropes)) * 0.2
        scores += mask.unsqueeze(-2)
        weights = scores.softmax(-1, dtype=torch.float32).type_as(x)
        if self.absorb:
            return torch.einsum("bshc,hdc->bshd", torch.einsum("bsht,btc->bshc", weights, latents), up[:, -VALUE:])
        return torch.einsum("bsht,bthd->bshd", weights, value)

    def select(self, x, start, mask):
        batch, tokens, _ = x.shape
        end = start + tokens
        q, key, weights = self.index(x).split([INDEX_HEADS * INDEX_WIDTH, INDEX_WIDTH, INDEX_HEADS], -1)
        self.keys[:batch, start:end] = key
        products = torch.einsum("bshd,btd->bsht", q.unflatten(-1, (INDEX_HEADS, -1)), self.keys[:batch, :end])
        scores = (products.relu_() * weights.unsqueeze(-1)).sum(2)
        scores += mask
        indices = scores.topk(min(self.top_k, end), dim=-1)[1]
        return torch.full((batch, tokens, end), -math.inf).scatter_(-1, indices, 0)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("top_k", [0, 6])
@pytest.mark.parametrize("absorb", [False, True])
@pytest.mark.quick("False-6-True", "True-0-False")
def test_prefill_then_decode(absorb, top_k, dynamic):
    eager = Layer(absorb, top_k)
    twin = copy.deepcopy(eager)
    compiled, x = Rewritten(twin, dynamic=dynamic), torch.randn(2, 22, SIZE)
    for start, end in [(0, 9), (9, 20), (20, 21), (21, 22)]:
        piece = x[:, start:end].contiguous()
        torch.testing.assert_close(compiled(piece, start), eager(piece, start), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(twin.state_dict(), eager.state_dict())
        # A weight that changes after compiling must be followed.
        for layer in (eager, twin):
            layer.up.weight.mul_(1.1)
    want = {"kv_update": 2, "indexer_topk": 1, "sparse_attention": 1} if top_k else {"kv_update": 1, "mla_attention": 1}
    assert not compiled.declined
    assert all(report.ops == want for report in compiled.reports)
    assert len(compiled.reports) == (2 if dynamic else 4)


def prefill_and_decode(kind):
    def build():
        torch.manual_seed(0)
        return kind()

    eager, twin = build(), build()
    compiled, x = Rewritten(twin), torch.randn(2, 10, strangers.SIZE)
    for start, end in [(0, 9), (9, 10)]:
        torch.testing.assert_close(compiled(x[:, start:end], start), eager(x[:, start:end], start), atol=1e-4, rtol=0)
        torch.testing.assert_close(twin.state_dict(), eager.state_dict())
    assert len(compiled.reports) == 2
    return compiled


@pytest.mark.parametrize(
    ("kind", "attentions", "writes"),
    [
        (strangers.Textbook, 1, 0),
        (strangers.StoredMask, 1, 1),
        (strangers.HeadsAsQueries, 1, 1),
        (strangers.OneSequenceAtATime, 2, 2),
        (strangers.RequestSlots, 1, 1),
        (strangers.RingBuffer, 1, 1),
        (strangers.GroupedUpProjection, 1, 1),
        (strangers.NormAfterTheCache, 1, 0),
        (strangers.BlockQuantised, 1, 1),
        (strangers.GatheredSelection, 1, 1),
        (strangers.GatheredWithinSequences, 1, 1),
        (strangers.NormalisedAfterwards, 1, 1),
    ],
)
def test_layers_in_other_styles(kind, attentions, writes):
    compiled = prefill_and_decode(kind)
    assert not compiled.declined
    assert all(
        (report.ops["mla_attention"], report.ops["kv_update"]) == (attentions, writes) for report in compiled.reports
    )
    for call in compiled.calls(Reader):
        assert call["q"].meta["val"].shape[2] == strangers.HEADS


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (strangers.ExpandedCache, "expanded keys"),
        (strangers.ExpandedCache, "load it with latentc.from_pretrained"),
        (strangers.OpaqueUpProjection, "opaque kernel"),
        (strangers.Int8Matmul, "not from a projection"),
    ],
)
def test_layers_that_cannot_be_lowered_say_why(kind, reason):
    for report in prefill_and_decode(kind).reports:
        assert not report.ops
        assert [reason in declined.reason for declined in report.declined] == [True]

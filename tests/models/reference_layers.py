"""Small attention layers with the structure of DeepSeek's reference V3, V3.2 and V4, with plain torch for kernels.

Each keeps its caches in buffers, and is called with the position of its first token.
"""

import math

import torch
from torch import nn

HIDDEN, HEADS, RANK, LATENT, NOPE, ROPE, VALUE = 48, 4, 20, 32, 16, 8, 12
INDEX_HEADS, INDEX_WIDTH, TOP_K, WINDOW = 16, 16, 5, 6
SEQUENCES, CAPACITY = 3, 48


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def rotated(x, turns):
    """`x` is `[batch, tokens, ..., ROPE]`."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns.view(len(turns), *[1] * (x.ndim - 3), -1)).flatten(-2).to(x.dtype)


def in_8_bits(x):
    scale = x.abs().amax(-1).float().clamp_min(1e-4) / 448
    return (x / scale[..., None]).to(torch.float8_e4m3fn), scale


class Layer(nn.Module):
    def __init__(self, query_width):
        super().__init__()
        self.to_rank, self.rank_norm = linear(HIDDEN, RANK), nn.RMSNorm(RANK)
        self.to_queries = linear(RANK, HEADS * query_width)
        angles = torch.outer(torch.arange(CAPACITY), 1e4 ** -(torch.arange(0, ROPE, 2) / ROPE))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))


class V3(Layer):
    def __init__(self):
        super().__init__(NOPE + ROPE)
        self.down, self.norm = linear(HIDDEN, LATENT + ROPE), nn.RMSNorm(LATENT)
        self.up, self.out = linear(LATENT, HEADS * (NOPE + VALUE)), linear(HEADS * VALUE, HIDDEN)
        self.register_buffer("latents", torch.zeros(SEQUENCES, CAPACITY, LATENT))
        self.register_buffer("ropes", torch.zeros(SEQUENCES, CAPACITY, ROPE))

    def forward(self, x, start):
        batch, count, _ = x.shape
        end, scale = start + count, (NOPE + ROPE) ** -0.5
        mask = torch.full((count, count), -math.inf).triu_(1) if count > 1 else None
        low, turns = self.rank_norm(self.to_rank(x)), self.turns[start:end]
        q, q_rope = self.to_queries(low).view(batch, count, HEADS, -1).split([NOPE, ROPE], -1)
        latent, rope = self.down(x).split([LATENT, ROPE], -1)
        q_rope, latent, rope = rotated(q_rope, turns), self.norm(latent), rotated(rope.contiguous(), turns)
        self.latents[:batch, start:end] = latent
        self.ropes[:batch, start:end] = rope
        if self.expands(count):
            nope, values = self.up(latent).view(batch, count, HEADS, -1).split([NOPE, VALUE], -1)
            keys = torch.cat([nope, rope[:, :, None].expand(-1, -1, HEADS, -1)], -1)
            scores = torch.einsum("bshd,bthd->bsht", torch.cat([q, q_rope], -1), keys).mul_(scale)
            out = torch.einsum("bsht,bthd->bshd", self.weights(scores, mask, x, low, start), values)
        else:
            up = self.up.weight.view(HEADS, -1, LATENT)
            scores = torch.einsum(
                "bshc,btc->bsht", torch.einsum("bshd,hdc->bshc", q, up[:, :NOPE]), self.latents[:batch, :end]
            )
            scores = (scores + torch.einsum("bshr,btr->bsht", q_rope, self.ropes[:batch, :end])) * scale
            out = torch.einsum("bsht,btc->bshc", self.weights(scores, mask, x, low, start), self.latents[:batch, :end])
            out = torch.einsum("bshc,hdc->bshd", out, up[:, -VALUE:])
        return self.out(out.flatten(2))

    def expands(self, count):
        return False

    def weights(self, scores, mask, x, low, start):
        if mask is not None:
            scores += mask.unsqueeze(1)
        return scores.softmax(-1, dtype=torch.float32).type_as(x)


class V32(V3):
    """Its indexer works in 8 bits, and applies each key's scale after the sum over heads."""

    def __init__(self, checks=False):
        super().__init__()
        self.checks = checks
        self.index_queries, self.index_key = linear(RANK, INDEX_HEADS * INDEX_WIDTH), linear(HIDDEN, INDEX_WIDTH)
        self.index_norm, self.index_weights = nn.LayerNorm(INDEX_WIDTH), linear(HIDDEN, INDEX_HEADS)
        self.register_buffer("index_keys", torch.zeros(SEQUENCES, CAPACITY, INDEX_WIDTH, dtype=torch.float8_e4m3fn))
        self.register_buffer("index_scales", torch.zeros(SEQUENCES, CAPACITY, 1))

    def expands(self, count):
        return count > 1

    def picks(self, mask, x, low, start):
        batch, end = len(x), start + x.shape[1]
        q, q_scale = in_8_bits(self.index_queries(low).unflatten(-1, (INDEX_HEADS, -1)))
        key, key_scale = in_8_bits(self.index_norm(self.index_key(x)))
        self.index_keys[:batch, start:end] = key
        self.index_scales[:batch, start:end] = key_scale[..., None]
        weights = self.index_weights(x).float() * INDEX_HEADS**-0.5 * q_scale * INDEX_WIDTH**-0.5
        keys, scales = self.index_keys[:batch, :end].contiguous(), self.index_scales[:batch, :end].contiguous()
        products = torch.einsum("bshd,btd->bsht", q.float(), keys.float())
        scores = (products.relu() * weights[..., None]).sum(2) * scales.mT
        if mask is not None:
            scores += mask
        picks = scores.topk(min(TOP_K, end))[1]
        if self.checks:
            assert torch.all(picks == picks.clone()), f"{picks=}"
        return picks

    def weights(self, scores, mask, x, low, start):
        picks = self.picks(mask, x, low, start)
        selection = torch.full((*x.shape[:2], scores.shape[-1]), -math.inf).scatter_(-1, picks, 0)
        if mask is not None:
            selection += mask
        scores += selection.unsqueeze(2)
        return scores.softmax(-1)


def attend_to_listed_rows(q, rows, sinks, listed):
    held = rows[torch.arange(len(q))[:, None, None], listed.long().clamp_min(0)]
    scores = (torch.einsum("bshc,bskc->bshk", q, held) * LATENT**-0.5).masked_fill(listed[:, :, None] < 0, -math.inf)
    top = scores.amax(-1, keepdim=True).clamp_min(-1e30)
    powers = (scores - top).exp()
    mixed = torch.einsum("bshk,bskc->bshc", powers, held)
    return (mixed / (powers.sum(-1, keepdim=True) + (sinks[:, None] - top).exp())).contiguous()


class Compressor(nn.Module):
    """Pools each run of `ratio` tokens into one row. The tokens of an unfinished run wait in a buffer."""

    def __init__(self, ratio, width):
        super().__init__()
        self.ratio, self.project, self.norm = ratio, linear(HIDDEN, 2 * width), nn.RMSNorm(width)
        self.register_buffer("waiting", torch.zeros(SEQUENCES, ratio, 2 * width))

    def forward(self, x, start, cache):
        """Writes the runs that end here to `cache`, and returns them."""
        (batch, count, _), projected = x.shape, self.project(x)
        if start == 0:
            whole = count - count % self.ratio
            self.waiting[:batch, : count - whole] = projected[:, whole:]
            runs = projected[:, :whole].unflatten(1, (-1, self.ratio))
        else:
            self.waiting[:batch, start % self.ratio] = projected[:, 0]
            if (start + 1) % self.ratio:
                return None
            runs = self.waiting[:batch, None]
        rows, gates = runs.chunk(2, -1)
        rows = self.norm((rows * gates.softmax(2)).sum(2))
        cache[:batch, start // self.ratio : (start + count) // self.ratio] = rows
        return rows


class V4(Layer):
    """One buffer holds a ring of recent rows and, behind it, the compressed ones. Rows are both keys and values."""

    def __init__(self, ratio, indexed):
        super().__init__(LATENT)
        self.ratio, self.indexed = ratio, indexed
        self.down, self.norm, self.out = linear(HIDDEN, LATENT), nn.RMSNorm(LATENT), linear(HEADS * LATENT, HIDDEN)
        self.sinks, self.compressor = nn.Parameter(torch.randn(HEADS)), Compressor(ratio, LATENT)
        self.register_buffer("rows", torch.zeros(SEQUENCES, WINDOW + CAPACITY // ratio, LATENT))
        self.index_queries, self.index_weights = linear(RANK, INDEX_HEADS * INDEX_WIDTH), linear(HIDDEN, INDEX_HEADS)
        self.index_compressor = Compressor(ratio, INDEX_WIDTH)
        self.register_buffer("index_keys", torch.zeros(SEQUENCES, CAPACITY // ratio, INDEX_WIDTH))

    def compressed_picks(self, x, low, start):
        batch, count, _ = x.shape
        runs, finished = (start + count) // self.ratio, (start + 1 + torch.arange(count)[:, None]) // self.ratio
        picks = torch.arange(runs).expand(batch, count, -1)
        if self.indexed:
            self.index_compressor(x, start, self.index_keys)
            q = self.index_queries(low).unflatten(-1, (INDEX_HEADS, -1))
            scores = torch.einsum("bshd,btd->bsht", q, self.index_keys[:batch, :runs])
            scores = (scores.relu_() * self.index_weights(x)[..., None]).sum(2)
            if start == 0:
                scores += torch.where(picks >= finished, -math.inf, 0)
            picks = scores.topk(min(TOP_K, runs))[1]
        return torch.where(picks >= finished, -1, picks + (WINDOW if start else count))

    def forward(self, x, start):
        batch, count, _ = x.shape
        low, turns = self.rank_norm(self.to_rank(x)), self.turns[start : start + count]
        q, row = self.to_queries(low).unflatten(-1, (HEADS, -1)), self.norm(self.down(x))
        for each in (q, row):
            each[..., -ROPE:].copy_(rotated(each[..., -ROPE:], turns))
        recent = start + torch.arange(count)[:, None] - torch.arange(WINDOW)
        recent = torch.where(recent < 0, -1, recent % WINDOW if start else recent)
        listed = torch.cat([recent.expand(batch, -1, -1), self.compressed_picks(x, low, start)], -1).int()
        if start == 0:
            split = count % WINDOW
            self.rows[:batch, split:WINDOW], self.rows[:batch, :split] = row[:, -WINDOW:].split(
                [WINDOW - split, split], 1
            )
            rows = torch.cat([row, self.compressor(x, start, self.rows[:, WINDOW:])], 1)
        else:
            self.rows[:batch, start % WINDOW] = row[:, 0]
            self.compressor(x, start, self.rows[:, WINDOW:])
            rows = self.rows[:batch]
        out = attend_to_listed_rows(q, rows, self.sinks, listed)
        out[..., -ROPE:].copy_(rotated(out[..., -ROPE:], turns.conj()))
        return self.out(out.flatten(2))

"""Whole MLA layers as people write them. Each is called with new tokens `[batch, tokens, SIZE]` and their position."""

import math

import torch
import torch.nn.functional as F
from torch import nn

BATCH, CAPACITY, SIZE, HEADS, LATENT, NOPE, ROPE, VALUE, TOP_K = 2, 32, 40, 4, 32, 16, 8, 24, 6


def rotate(x, positions):
    """`x` is `[..., tokens, heads, ROPE]`."""
    angles = positions[..., None, None] * 100 ** -(torch.arange(0, ROPE, 2) / ROPE)
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2).type_as(x)


class Base(nn.Module):
    def __init__(self, *cache_shape):
        super().__init__()
        self.query = nn.Linear(SIZE, HEADS * (NOPE + ROPE))
        self.down = nn.Linear(SIZE, LATENT + ROPE)
        self.up = nn.Linear(LATENT, HEADS * (NOPE + VALUE), bias=False)
        self.cache = nn.Buffer(torch.zeros(*(cache_shape or (BATCH, CAPACITY)), LATENT + ROPE))

    def parts(self, x, start):
        """The positions, the queries `[batch, tokens, heads, ...]` and the new rows of the cache."""
        positions = start + torch.arange(x.shape[1])
        q, q_rope = (3 * self.query(x)).unflatten(-1, (HEADS, -1)).split([NOPE, ROPE], -1)
        latent, rope = self.down(x).split([LATENT, ROPE], -1)
        row = torch.cat([F.rms_norm(latent, (LATENT,)), rotate(rope[:, :, None], positions)[:, :, 0]], -1)
        return positions, torch.cat([q, rotate(q_rope, positions)], -1), row

    def expand(self, rows):
        """Keys and values `[..., heads, keys, width]`."""
        nope, values = self.up(rows[..., :LATENT]).unflatten(-1, (HEADS, -1)).split([NOPE, VALUE], -1)
        keys = torch.cat([nope, rows[..., None, LATENT:].expand(*nope.shape[:-1], -1)], -1)
        return keys.transpose(-2, -3), values.transpose(-2, -3)

    def absorbed(self, q):
        weight = self.up.weight.view(HEADS, -1, LATENT)
        return torch.cat([torch.einsum("...hd,hdc->...hc", q[..., :NOPE], weight[:, :NOPE]), q[..., NOPE:]], -1)


class Textbook(nn.Module):
    """No rope, a matrix each for keys and values, and a cache that grows."""

    def __init__(self):
        super().__init__()
        self.query, self.down = nn.Linear(SIZE, HEADS * NOPE), nn.Linear(SIZE, LATENT)
        self.up, self.up_values = nn.Linear(LATENT, HEADS * NOPE), nn.Linear(LATENT, HEADS * NOPE)
        self.cache = None

    def forward(self, x, start):
        batch, tokens, _ = x.shape
        self.cache = self.down(x) if self.cache is None else torch.cat([self.cache, self.down(x)], 1)
        q, keys, values = (
            tensor.view(batch, -1, HEADS, NOPE).transpose(1, 2).contiguous()
            for tensor in (self.query(x), self.up(self.cache), self.up_values(self.cache))
        )
        scores = q @ keys.transpose(-2, -1)
        scores.masked_fill_(torch.arange(start, start + tokens)[:, None] < torch.arange(keys.size(2)), -torch.inf)
        return torch.softmax(scores / torch.sqrt(torch.tensor(float(NOPE))), dim=-1) @ values


class StoredMask(Base):
    """A fixed cache, and rows of a causal mask that is a buffer."""

    def __init__(self):
        super().__init__()
        self.causal = nn.Buffer(torch.ones(CAPACITY, CAPACITY, dtype=torch.bool).tril())

    def forward(self, x, start):
        positions, q, row = self.parts(x, start)
        self.cache[:, positions] = row
        mask = self.causal[None, None, positions]
        return F.scaled_dot_product_attention(q.transpose(1, 2), *self.expand(self.cache), attn_mask=mask)


class HeadsAsQueries(Base):
    """Absorbed, with the heads folded into the queries so that SDPA sees one head."""

    def forward(self, x, start):
        positions, q, row = self.parts(x, start)
        self.cache.index_copy_(1, positions, row)
        mask = (torch.arange(CAPACITY) <= positions[:, None]).repeat_interleave(HEADS, 0)
        q, rows = self.absorbed(q).flatten(1, 2)[:, None], self.cache[:, None]
        return F.scaled_dot_product_attention(q, rows, rows[..., :LATENT], mask, scale=0.2)


class OneSequenceAtATime(Base):
    """No batch axis: tokens come first, and a Python loop runs over the sequences."""

    def forward(self, x, start):
        _, q, row = self.parts(x, start)
        end, outputs = start + x.shape[1], []
        for sequence in range(BATCH):
            self.cache[sequence, start:end] = row[sequence]
            keys, values = self.expand(self.cache[sequence, :end])
            scores = torch.einsum("qhd,hkd->hqk", q[sequence], keys).float() * 0.2
            scores = scores + torch.full((x.shape[1], end), -math.inf).triu(start + 1)
            outputs.append(torch.einsum("hqk,hkd->qhd", scores.softmax(-1), values))
        return torch.stack(outputs)


class RequestSlots(Base):
    """Each request owns one row of a larger cache."""

    def __init__(self):
        super().__init__(5, CAPACITY)
        self.slots = nn.Buffer(torch.tensor([3, 1]))

    def forward(self, x, start):
        positions, q, row = self.parts(x, start)
        self.cache[self.slots[:, None], positions] = row
        mask = torch.arange(CAPACITY) <= positions[:, None]
        return F.scaled_dot_product_attention(q.transpose(1, 2), *self.expand(self.cache[self.slots]), mask)


class RingBuffer(Base):
    """A sliding window whose cache wraps round, with each slot's position beside it."""

    def __init__(self):
        super().__init__(BATCH, 16)
        self.held = nn.Buffer(torch.full((16,), -99))

    def forward(self, x, start):
        positions, q, row = self.parts(x, start)
        self.cache[:, positions % 16], self.held[positions % 16] = row, positions
        age = positions[:, None] - self.held
        return F.scaled_dot_product_attention(q.transpose(1, 2), *self.expand(self.cache), (age >= 0) & (age < 5))


class GroupedUpProjection(Base):
    """Pairs of heads share their keys and values."""

    def forward(self, x, start):
        positions, q, row = self.parts(x, start)
        self.cache[:, positions] = row
        q, mask = torch.cat([q, q.flip(-1)], 2).transpose(1, 2), torch.arange(CAPACITY) <= positions[:, None]
        return F.scaled_dot_product_attention(q, *self.expand(self.cache), mask, enable_gqa=True)


class NormAfterTheCache(Base):
    """The cache holds the raw latent, which is normalised once for the keys and once for the values."""

    def forward(self, x, start):
        positions, q, row = self.parts(x, start)
        self.cache[:, positions] = row
        keys, values = (self.expand(F.layer_norm(self.cache, (LATENT + ROPE,)))[part] for part in range(2))
        return F.scaled_dot_product_attention(
            q.transpose(1, 2), keys, values, torch.arange(CAPACITY) <= positions[:, None]
        )


class BlockQuantised(Base):
    """An e4m3 up-projection with a scale for each block, which is dequantised and then absorbed."""

    def __init__(self):
        super().__init__()
        self.stored = nn.Buffer((self.up.weight.detach() * 100).to(torch.float8_e4m3fn))
        self.scales = nn.Buffer(torch.rand(HEADS * (NOPE + VALUE) // 16, LATENT // 16) / 50)

    def forward(self, x, start):
        positions, q, row = self.parts(x, start)
        self.cache[:, positions] = row
        blocks = self.stored.view(-1, 16, LATENT // 16, 16).float() * self.scales[:, None, :, None]
        keys, values = blocks.view(HEADS, -1, LATENT).split([NOPE, VALUE], 1)
        latents, ropes = self.cache.split([LATENT, ROPE], -1)
        scores = torch.einsum("bqhd,hdc,bsc->bhqs", q[..., :NOPE], keys, latents)
        scores = (scores + torch.einsum("bqhr,bsr->bhqs", q[..., NOPE:], ropes)) * 0.2
        scores = scores + (torch.arange(CAPACITY) > positions[:, None]) * -1e9
        return torch.einsum("bhqs,bsc,hvc->bqhv", scores.softmax(-1), latents, values)


class GatheredSelection(Base):
    """Sparse attention that gathers each query's rows, where others scatter a mask."""

    def forward(self, x, start):
        positions, q, row = self.parts(x, start)
        self.cache[:, positions] = row
        chosen = (positions[:, None] - 2 * torch.arange(TOP_K)).expand(BATCH, -1, -1)
        rows = self.cache[torch.arange(BATCH)[:, None, None], chosen.clamp(min=0)]
        scores = torch.einsum("bqhd,bqkd->bqhk", self.absorbed(q), rows) * 0.2
        weights = scores.masked_fill(chosen[:, :, None] < 0, -math.inf).softmax(-1)
        return torch.einsum("bqhk,bqkc->bqhc", weights, rows[..., :LATENT])


class GatheredWithinSequences(Base):
    """The same with `gather`, and with the rows expanded."""

    def forward(self, x, start):
        positions, q, row = self.parts(x, start)
        self.cache[:, positions] = row
        chosen = (positions[:, None] - 2 * torch.arange(TOP_K)).expand(BATCH, -1, -1)
        index = chosen.clamp(min=0).flatten(1)[..., None].expand(-1, -1, LATENT + ROPE)
        keys, values = self.expand(self.cache.gather(1, index).unflatten(1, (-1, TOP_K)))
        return F.scaled_dot_product_attention(q[:, :, :, None], keys, values, chosen[:, :, None, None] >= 0)


class NormalisedAfterwards(Base):
    """The values are mixed by unnormalised weights, as in a flash kernel's description."""

    def forward(self, x, start):
        positions, q, row = self.parts(x, start)
        self.cache[:, positions] = row
        keys, values = self.expand(self.cache)
        scores = (q.transpose(1, 2) @ keys.mT).masked_fill(torch.arange(CAPACITY) > positions[:, None], -math.inf)
        powers = torch.exp(scores - scores.amax(-1, keepdim=True))
        return powers @ values / powers.sum(-1, keepdim=True)


class ExpandedCache(Base):
    def __init__(self):
        super().__init__()
        self.keys, self.values = (nn.Buffer(torch.zeros(BATCH, HEADS, CAPACITY, w)) for w in (NOPE + ROPE, VALUE))

    def forward(self, x, start):
        _, q, row = self.parts(x, start)
        end = start + x.shape[1]
        self.keys[:, :, start:end], self.values[:, :, start:end] = self.expand(row)
        scores = q.transpose(1, 2) @ self.keys[:, :, :end].mT + torch.full((x.shape[1], end), -math.inf).triu(start + 1)
        return scores.softmax(-1) @ self.values[:, :, :end]


@torch.library.custom_op("strangers::quantised_linear", mutates_args=())
def quantised_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.linear(x.to(torch.float8_e4m3fn).float(), weight)


quantised_linear.register_fake(lambda x, weight: F.linear(x, weight))


class OpaqueUpProjection(StoredMask):
    """A kernel that quantises its input too, so that it is not linear."""

    def __init__(self):
        super().__init__()
        self.up.forward = lambda x: quantised_linear(x, self.up.weight)


class Int8Matmul(StoredMask):
    def __init__(self):
        super().__init__()
        self.up.forward = self.project

    def project(self, x):
        stored = (self.up.weight * 500).to(torch.int8)
        return torch._int_mm((x * 30).to(torch.int8).flatten(0, 1), stored.T).view(*x.shape[:2], -1) / 15000

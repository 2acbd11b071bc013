"""One attention layer. Its tensors are `[batch, heads, queries or keys, ...]`."""

import math

import torch
import torch.nn.functional as F

from tests.generated import masks
from tests.generated.caches import cached_parts
from tests.generated.inputs import latent_columns
from tests.generated.program import CAP, SCALE
from tests.generated.projections import head_weights, join, per_head, project
from tests.generated.scales import cancelled, constant, restored, times_constant
from tests.generated.selections import gathered, selected
from tests.generated.softmaxes import normalised, ramp


def attention(p, t, also_returned):
    q, new = _queries_and_rows(p, t)
    latent, rope = cached_parts(p, t, new, also_returned)
    if p.miss == "rope of other keys" and p.rope:
        rope = rope.roll(1, 1)
    latent, rope = masks.rejoined(p, latent, 1), masks.rejoined(p, rope, 1)
    if p.selection == "gathered":
        # Each query is a sequence of its own.
        q, latent, rope = q.flatten(0, 1)[:, None], gathered(p, t, latent), gathered(p, t, rope) if p.rope else None
        visible = additive = None
    else:
        visible, additive = _masks(p, t, also_returned)
    q = times_constant(p, "query", restored(p, "q", q.transpose(1, 2)))
    if p.scale == "query":
        q = q * SCALE
    pairs, values = _operands(p, t, q, times_constant(p, "latent", restored(p, "latent", latent)), rope)
    if p.miss == "cache cleared before attention":
        latent.zero_()
    elif p.miss == "weight changed before attention":
        t["weight"].mul_(2)
    if p.uses_sdpa:
        out = _sdpa(p, t, *pairs[0], values, visible, additive)
    else:
        out = _spelt_out(p, t, pairs, values, visible, additive, also_returned)
    if p.miss == "cache cleared after attention":
        latent.zero_()
    return torch.einsum("bhqc,hvc->bqhv", out, head_weights(p, t)[1]) if p.form.startswith("absorbed") else out


def _queries_and_rows(p, t):
    q, new = t["q"], t["new"]
    if p.magnified in ("q", "latent") or p.source == "given":
        return q, new
    if p.source == "projected":
        return F.linear(t["states"], t["to_q"]).unflatten(-1, (p.heads, -1)), F.linear(t["states"], t["to_new"])
    if p.source == "normed":
        wide = new.to(torch.promote_types(p.dtype, torch.float32))
        mean_square = wide[..., latent_columns(p)].pow(2).mean(-1, keepdim=True)
        return q, t["norm"] * (wide * torch.rsqrt(mean_square + 1e-6)).to(p.dtype)
    half, cos, sin = (p.latent + p.rope) // 2, t["new_angles"].cos(), t["new_angles"].sin()
    first, second, rest = new[..., :half], new[..., half : 2 * half], new[..., 2 * half :]
    return q, torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _masks(p, t, also_returned):
    visible, additive = masks.visible_keys(p, t)
    if p.selection != "none":
        visible, additive = selected(p, t, visible, also_returned)
    else:
        visible, additive = (masks.rejoined(p, mask, -1, is_mask=True) for mask in (visible, additive))
    additive = None if additive is None else additive[:, None]
    if p.alibi and p.selection == "none":
        keys, queries = masks.positions(p, t)
        slopes = (t["slopes"][None, :, None, None] * (keys - queries)).to(p.dtype)
        additive = slopes if additive is None else additive + slopes
    return None if visible is None else visible.expand(p.batch, -1, -1)[:, None], additive


def _operands(p, t, q, latent, rope):
    """The pairs of queries and keys whose products add up to the scores, and the values."""
    q, q_rope = q[..., : p.nope], q[..., p.nope :]
    if p.form in ("joined", "split"):
        keys, values = project(p, t, latent)
        rope = per_head(p, t, rope) if p.rope else None
    else:
        keys = values = restored(p, "latent", latent, after=True)[:, None]
        rope = rope[:, None] if p.rope else None
        q = q if p.form == "one einsum" else torch.einsum("bhqd,hdc->bhqc", q, head_weights(p, t)[0])
        values = project(p, t, latent)[1] if p.form == "keys absorbed" else values
    if p.miss == "values of other keys":
        values = values.flip(2)
    elif p.miss == "keys of other sequences":
        keys = keys.roll(1, 0)
    elif p.miss == "heads swapped":
        values = values.flip(1)
    elif p.miss == "key overwritten":
        keys = keys.clone()
        keys[:, :, 0] = 1
    pairs = [(q, keys), (q_rope, rope)] if p.rope else [(q, keys)]
    if p.rope and p.form.endswith("joined"):
        pairs = [(join(p, q, q_rope), join(p, keys, rope))]
    return [(q, keys * SCALE if p.scale == "keys" else keys) for q, keys in pairs], values


def _sdpa(p, t, q, keys, values, visible, additive):
    width = values.shape[-1]
    if p.penalty is not None and p.selection != "gathered":
        additive = masks.penalised(p, t, additive, p.penalty, heads=True)
    if p.fill is not None and additive is None and visible is not None:
        additive = torch.zeros(visible.shape, dtype=p.dtype)
    mask = (
        visible if additive is None else additive if visible is None else additive.masked_fill(~visible, p.hidden_score)
    )
    if p.core == "padded sdpa" and width < q.shape[-1]:
        values = F.pad(values, (0, q.shape[-1] - width), value=float(p.miss == "values padded with 1"))
    scale = None if p.scale == "query" else SCALE
    if p.magnified == "q" and p.restored == "after the product":
        scale = SCALE / p.magnitude
    is_causal = p.mask == "is_causal" and p.selection == "none" and additive is None and p.bound is None
    q, mask = q.expand(-1, p.heads, -1, -1) if p.broadcast else q, None if is_causal else mask
    out = F.scaled_dot_product_attention(q, keys, values, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    return out if p.miss == "values padded with 1" and not p.form.startswith("absorbed") else out[..., :width]


def _product(p, left, right):
    if p.core in ("bmm", "baddbmm"):
        left, right = (side.expand(-1, p.heads, -1, -1).flatten(0, 1) for side in (left, right))
        unread = left.new_full((1, 1, 1), math.nan)
        out = torch.bmm(left, right) if p.core == "bmm" else torch.baddbmm(unread, left, right, beta=0)
        return out.unflatten(0, (-1, p.heads))
    if p.core == "multiply":
        return (left[..., None] * right[:, :, None]).sum(-2)
    if p.core == "einsum":
        out = torch.einsum(f"bhqd,bhds->{p.order}", left, right)
        return out.permute([p.order.index(axis) for axis in "bhqs"])
    return left @ right


def _spelt_out(p, t, pairs, values, visible, additive, also_returned):
    (q, keys), *rest = pairs
    if p.form == "one einsum":
        scores = torch.einsum("bhqd,bsc,hdc->bhqs", q, keys[:, 0], head_weights(p, t)[0])
    else:
        scores = _product(p, q, keys.mT)
    for other_q, other_keys in rest:
        scores = scores + _product(p, other_q, other_keys.mT)
    if p.miss == "query changed after scores":
        t["q"].zero_()
    scores = _scaled(p, t, scores)
    if p.selection != "gathered":
        scores = _masked(p, t, scores, visible, additive)
    if p.miss == "mask changed after use":
        t["visible"].fill_(True)
        t["additive"].zero_()
    weights, divisor = normalised(p, t, scores, visible)
    if p.miss == "weights returned":
        also_returned.append(weights)
    if p.form == "one einsum":
        return torch.einsum("bhqs,bsc,hvc->bqhv", weights, values[:, 0], head_weights(p, t)[1])
    return _product(p, weights, values) if divisor is None else _product(p, weights, values) / divisor


def _scaled(p, t, scores):
    scores = times_constant(p, "scores", restored(p, "q", scores, after=True))
    if p.scale == "scores":
        scores = SCALE * scores
    elif p.scale == "divide":
        scores = scores / math.sqrt(p.nope + p.rope)
    elif p.scale == "tensor":
        scores = scores / t["temperature"]
    elif p.scale == "per head":
        scores = t["per_head"][:, None, None] * scores
    if p.miss == "squared scores":
        scores = scores * scores * 0.1
    elif p.miss == "scores scaled by key":
        scores = scores * ramp(p, 1, scores)
    elif p.miss == "negated scores":
        scores = -scores
    return CAP * torch.tanh(scores / CAP) if p.cap else scores


def _masked(p, t, scores, visible, additive):
    scores = cancelled(p, t, scores)
    if p.constant and p.constant_use == "bias":
        scores = scores + ~t["preferred"][:, None, :, : p.keys] * constant(p).to(p.dtype)
    if p.penalty is not None:
        scores = masks.penalised(p, t, scores, p.penalty, heads=True)
    if additive is not None:
        scores = scores + additive
    if visible is not None:
        scores = masks.hidden(p, scores, visible)
    if p.miss == "cap after mask":
        return scores.tanh()
    return scores / t["temperature"] if p.miss == "scale after mask" else scores

"""From the cached rows, `[batch, keys, width]`, to keys and values, `[batch, heads, keys, width]`."""

import torch
import torch.nn.functional as F

from tests.generated.scales import restored


def up_weight(p, t):
    weight = restored(p, "weight", t["weight"])
    return weight.expand(p.heads, -1, -1).flatten(0, 1) if p.broadcast == "weight" else weight


def head_weights(p, t):
    """The keys' and the values', each `[heads, width, latent]`."""
    weight = restored(p, "weight", up_weight(p, t), after=True)
    return weight.view(p.heads, -1, p.latent).split([p.nope, p.value], 1)


def project(p, t, latent):
    """Keys without their rope part, and values."""

    def split(projected):
        projected = restored(p, "latent", projected, after=True)
        if p.projection == "keys first":
            parts = projected.split([p.heads * p.nope, p.heads * p.value], -1)
            return [part.unflatten(-1, (p.heads, -1)).transpose(1, 2) for part in parts]
        return projected.unflatten(-1, (p.heads, -1)).transpose(1, 2).split([p.nope, p.value], -1)

    if p.factorised:
        low = F.linear(latent, t["down"])
        chained = split(F.linear(F.linear(low, t["middle"]) if p.factorised == "thrice" else low, t["up"]))
        if p.factorised in ("both", "thrice"):
            return chained
        plain = split(_affine(p, t, latent))
        return (chained[0], plain[1]) if p.factorised == "keys" else (plain[0], chained[1])
    if p.projection == "separate":
        parts = [torch.einsum("bsc,hdc->bhsd", latent, part) for part in head_weights(p, t)]
        return [restored(p, "latent", part, after=True) for part in parts]
    out = _affine(p, t, latent)
    if p.projection in ("lora", "dora") or "adapter " in f"{p.miss} ":
        low = F.linear(latent.flip(1) if p.miss == "adapter of other rows" else latent, t["down"])
        adapted = F.linear(low.tanh() if p.miss == "nonlinear adapter" else low, t["up"]) * 0.5
        if p.miss == "adapter on the values alone":
            return split(out)[0], split(out + adapted)[1]
        if p.projection == "dora":
            gain = t["bias"] / (up_weight(p, t) + 0.5 * t["up"] @ t["down"]).norm(dim=1)
            adapted = (gain - 1) * out + gain * adapted
        out = out + adapted
    if p.miss == "nonlinear up-projection":
        out = F.silu(out)
    elif p.miss == "rounded up-projection":
        out = out.to(torch.bfloat16).to(p.dtype)
    elif p.miss in ("up-projection scaled by key", "bias by key"):
        by_key = torch.arange(latent.shape[1], dtype=p.dtype)[:, None] * 0.1
        out = out + by_key if p.miss == "bias by key" else out * by_key
    return split(out)


def _affine(p, t, latent):
    kind = p.projection
    if kind == "blocks":
        scales = t["block_scales"].repeat_interleave(2, 0).repeat_interleave(4, 1)
        if p.unit_axis:
            scales = scales[: len(t["codes"]), : p.latent]
        return F.linear(latent, t["codes"].to(p.dtype) * scales)
    if kind == "scaled rows":
        return F.linear(latent, t["codes"].to(p.dtype)) * (t["bias"] / 300)
    weight = up_weight(p, t)
    if kind == "addmm":
        out = torch.addmm(t["bias"], latent.flatten(0, 1), weight.T, beta=0.5, alpha=2).view(*latent.shape[:2], -1)
    elif kind == "matmul":
        out = latent @ weight.T
    elif kind == "einsum":
        out = torch.einsum("oc,bsc->sob", weight, latent).permute(2, 0, 1)
    elif kind == "tensordot":
        out = torch.tensordot(latent, weight, ([2], [1]))
    else:
        out = F.linear(
            latent * 1.5 if kind == "scaled latent" else latent, weight, t["bias"] if kind == "bias" else None
        )
    return restored(p, "weight", out, after=True)


def per_head(p, t, rope):
    rope = rope[:, None]
    if p.sharing == "repeat":
        rope = rope.repeat(1, p.heads, 1, 1)
    elif p.sharing == "repeat_interleave":
        rope = rope.repeat_interleave(p.heads, 1)
    else:
        rope = rope.expand(-1, p.heads, -1, -1)
    if p.sharing.startswith("rotated") and p.selection != "gathered":
        angles = t["angles"][: p.keys]
        if p.sharing == "rotated halves":
            turned = torch.cat([-rope[..., p.rope // 2 :], rope[..., : p.rope // 2]], -1)
        else:
            turned = torch.stack([-rope[..., 1::2], rope[..., ::2]], -1).flatten(-2)
        rope = rope * angles.cos() + turned * angles.sin()
    return rope * t["per_head"][:, None, None] if p.miss == "rope per head" else rope


def join(p, content, rope):
    if p.joining.startswith("fill"):
        shape = *content.shape[:-1], content.shape[-1] + p.rope
        whole = content.new_empty(shape) if p.joining == "fill" else content.new_zeros(shape)
        whole[..., content.shape[-1] :] = rope
        whole[..., : content.shape[-1]] = content
        return whole
    rope = rope.expand(*content.shape[:-1], -1) if p.broadcast == "q" else rope
    return torch.cat([rope, content] if p.joining == "rope first" else [content, rope], -1)

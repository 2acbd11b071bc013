"""The tensors that a program is called with."""

import torch

from tests.generated.program import PAGE, PAGED, within

# Their exact values say which keys are seen.
MASKS = ("additive", "penalties", "keep")
# What a second layer has of its own.
OWN_STEP = ("q", "new", "states", "index_q", "index_new", "hidden", "length")
OWN_CACHES = ("latents", "ropes", "rows", "index_keys")
_MAGNIFIED = {"latent": ("latents", "rows", "new"), "index_keys": ("index_keys", "index_new")}
_BROADCAST_AXIS = {"q": 2, "index_weights": 2, "index_q": 2, "route_weights": 1}


def values(p, seed):
    """Tensors that share no memory. Those of seed 0 have only valid indices."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def integers(end, *shape):
        return torch.randint(end, shape, generator=generator)

    made = _experts(p, normal, integers) if p.subject == "experts" else _attention(p, normal, integers)
    if "per_head" in made:
        made["slopes"] = made["per_head"].clone()
    for name in _MAGNIFIED.get(p.magnified, [p.magnified]):
        if name in made:
            columns = latent_columns(p) if name in ("rows", "new") else slice(None)
            made[name][..., columns] *= p.magnitude
    if p.broadcast in made.keys() & _BROADCAST_AXIS:
        made[p.broadcast] = made[p.broadcast].narrow(_BROADCAST_AXIS[p.broadcast], 0, 1).contiguous()
    if seed and p.bad_index in made:
        _spoil(p, made, seed)
    if p.second_layer:
        for name in [name for name in OWN_STEP + OWN_CACHES if name in made]:
            made[f"{name}_2"] = -made[name].flip(0) if made[name].is_floating_point() else made[name].clone()
    return {name: t.to(p.dtype) if t.dtype == torch.float64 else t for name, t in made.items()}


def arguments(p, tensors):
    """Copies for one call, which share memory and need gradients as the program says."""
    given = {name: tensor.clone() for name, tensor in tensors.items()}
    if p.one_memory and "latents" in given:
        both = torch.cat([given["latents"], given["ropes"]], -1)
        start = p.latent - (p.one_memory == "overlapping" and p.magnified != "latent")
        given["latents"], given["ropes"] = both[..., : p.latent], both[..., start : start + p.rope]
    if p.alias in given:
        whole = given[p.alias]
        given["alias"] = whole[..., :2] if whole.is_floating_point() else whole[...]
    if p.learned in given:
        given[p.learned].requires_grad_()
    return given


def latent_columns(p):
    return slice(p.rope, None) if p.buffers == "rope first" else slice(p.latent)


def _attention(p, normal, integers):
    # The last page belongs to nobody, so that an index of -1 writes no row twice.
    pool = p.pages * p.batch + 2

    def cache(width):
        if p.write in PAGED:
            return normal(pool, PAGE, width)
        rows = p.start if p.write == "cat" else p.capacity
        return normal(*{"bsd": (p.batch, rows), "sbd": (rows, p.batch), "b1sd": (p.batch, 1, rows)}[p.layout], width)

    outputs, row, tokens = p.heads * (p.nope + p.value), p.latent + p.rope, (p.batch, p.queries)
    keys, positions = torch.arange(p.capacity), p.start + torch.arange(p.queries)
    visible = (normal(*tokens, p.capacity) > -0.5) & (keys <= positions[:, None]) | (keys == positions[:, None])
    if p.blind:
        visible[-1, 0] = False
    preferred = {
        "half": normal(p.batch, 1, p.capacity) > 0,
        "few": normal(p.batch, 1, p.capacity) > 1,
        "last": (keys >= p.start + p.queries - 1).repeat(p.batch, 1, 1),
        "none": torch.zeros(p.batch, 1, p.capacity, dtype=torch.bool),
    }[p.preferred]
    indices = integers(p.start + p.queries, *tokens, p.top_k)
    indices[..., p.top_k // 2] = positions
    return {
        "q": normal(*tokens, p.heads, p.nope + p.rope), "new": normal(*tokens, row),
        "states": normal(*tokens, 16), "to_q": normal(p.heads * (p.nope + p.rope), 16) / 4,
        "to_new": normal(row, 16) / 4, "norm": normal(row), "new_angles": normal(p.queries, row // 2),
        "latents": cache(p.latent), "ropes": cache(p.rope), "rows": cache(row),
        "table": normal(pool - 1).argsort()[1:].view(p.batch, p.pages).clone(),
        "positions": positions, "length": torch.tensor(p.start),
        "weight": normal(outputs // p.heads if p.broadcast == "weight" else outputs, p.latent) / p.latent**0.5,
        "bias": normal(outputs), "down": normal(p.rank, p.latent) / 4, "up": normal(outputs, p.rank),
        "middle": normal(p.rank, p.rank),
        "codes": (integers(255, outputs, p.latent) - 127).to(torch.int8),
        "block_scales": normal(-(-outputs // 2), -(-p.latent // 4)) / 300,
        "temperature": normal().abs() + 2, "per_head": normal(p.heads), "angles": normal(p.capacity, p.rope),
        "visible": visible, "additive": normal(*visible.shape).masked_fill(~visible, p.hidden_score),
        "padding": integers(p.start + 1, p.batch),
        "preferred": preferred, "keep": preferred.double(), "key_bias": normal(*tokens, p.capacity),
        "penalties": (~preferred).double() * within(p.penalty or p.index_penalty or 0, p.dtype),
        "bound": torch.tensor(p.bound or 0),
        "indices": indices,
        "index_q": normal(*tokens, p.index_heads, p.index_width), "index_weights": normal(*tokens, p.index_heads),
        "index_new": normal(*tokens, p.index_width), "index_keys": cache(p.index_width),
        "residual": normal(1024 * p.batch),
    }  # fmt: skip


def _experts(p, normal, integers):
    tokens, slots = p.batch * p.queries, min(p.top_k, p.experts)
    inward, outward = (p.expert_width, p.latent), (p.latent, p.expert_width)
    return {
        "hidden": normal(tokens, p.latent), "router": normal(p.experts, p.latent) / 4,
        "expert_ids": integers(p.experts, tokens, slots), "route_weights": normal(tokens, slots),
        "gate": normal(p.experts, *inward) / 4, "up": normal(p.experts, *inward) / 4,
        "gate_up": normal(p.experts, 2 * p.expert_width, p.latent) / 4, "down": normal(p.experts, *outward) / 4,
        "shared_gate": normal(*inward) / 4, "shared_up": normal(*inward) / 4, "shared_down": normal(*outward) / 4,
        "residual": normal(1024 * p.batch),
    }  # fmt: skip


def _spoil(p, made, seed):
    """Moves one index out of its range, or makes it negative, which some of eager's ops accept."""
    size = {"positions": p.capacity, "table": p.pages * p.batch + 2, "indices": p.keys, "expert_ids": p.experts}
    size, flat = size[p.bad_index], made[p.bad_index].view(-1)
    place = seed % len(flat)
    flat[place] = {
        "size": size, "beyond": size + 3, "minus one": -1, "from the end": flat[place] - size, "below": -size - 1,
        "plus 2**32": flat[place] + 2**32,
    }[p.bad_value]  # fmt: skip
    if p.bad_index == "positions":
        made["length"] = flat[place] - place

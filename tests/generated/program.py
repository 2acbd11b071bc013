"""One attention layer, written in whichever of many ways a `Program` says.

The first choice in each list is the plainest, which is where Hypothesis shrinks to. A choice that does not apply,
such as a soft cap under SDPA, is ignored.
"""

import math
from dataclasses import dataclass, field, fields

import torch
import torch.nn.functional as F

PAGE, RANK, INDEX_HEADS, INDEX_WIDTH, TOP_K, SCALE, CAP = 4, 2, 24, 6, 3, 0.3, 1.5
IN_PLACE = ("slice", "narrow", "index_copy_", "index_put_", "by sequence", "scatter_", "pages", "slots")
# Each changes what the layer computes, or when it computes it, so that a careless rewrite would be wrong.
MISSES = (
    "nonlinear up-projection", "rounded up-projection", "up-projection scaled by key", "bias by key",
    "nonlinear adapter", "adapter of other rows", "adapter on the values alone", "values of other keys",
    "keys of other sequences", "rope per head", "rope of other keys", "heads swapped", "key overwritten",
    "cache cleared before attention", "cache cleared after attention", "weight changed before attention",
    "query changed after scores", "write after read", "write accumulates", "write skips a column", "squared scores",
    "scores scaled by key", "negated scores", "finite fill", "cap after mask", "scale after mask",
    "softmax over queries", "softmax over heads", "shift by key", "weights scaled by key", "weights returned",
    "weights zeroed", "normalised over another axis", "mask reversed", "mask changed after use", "values padded with 1",
    "smallest scores", "selection inverted", "selection returned", "selection by place", "gelu in the indexer",
)  # fmt: skip


def one_of(*choices):
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True)
class Program:
    # Sizes often coincide, so that no check of shapes can stand in for a check of axes.
    batch: int = one_of(2, 1, 3, 4)
    heads: int = one_of(4, 2, 3, 1)
    queries: int = one_of(1, 2, 3, 4)
    past: int = one_of(7, 4, 1, 0)
    latent: int = one_of(16, 8)
    nope: int = one_of(8, 16, 4)
    rope: int = one_of(4, 8, 2, 0)
    value: int = one_of(8, 6, 16)
    double: bool = one_of(False, True)
    dynamic: bool = one_of(*[False] * 29, True)

    write: str = one_of(*IN_PLACE, "cat", "out of place", "no cache")
    buffers: str = one_of("two", "latent first", "rope first")
    layout: str = one_of("bsd", "sbd", "b1sd")
    read: str = one_of("whole", "live")
    form: str = one_of("joined", "joined", "split", "absorbed", "absorbed joined", "keys absorbed", "one einsum")
    projection: str = one_of(
        "linear", "matmul", "einsum", "tensordot", "separate", "bias", "addmm", "lora", "rank one", "dora",
        "scaled rows", "blocks", "scaled latent",
    )  # fmt: skip
    sharing: str = one_of("expand", "repeat", "repeat_interleave", "rotated halves", "rotated pairs")
    joining: str = one_of("cat", "rope first", "fill")
    core: str = one_of("sdpa", "matmul", "einsum", "bmm", "baddbmm", "multiply", "padded sdpa")
    order: str = one_of("bhqs", "bqhs", "sqbh", "hsbq", "qshb")
    scale: str = one_of("scores", "query", "keys", "divide", "tensor", "per head")
    cap: bool = one_of(False, False, True)
    sink: bool = one_of(False, False, False, True)
    alibi: bool = one_of(False, False, False, True)
    mask: str = one_of("compare", "tril", "window", "padding", "bool input", "float input")
    hiding: str = one_of("masked_fill", "masked_fill_", "where", "add", "subtract")
    fill: float = one_of(-math.inf, -1e9, -3e38)
    softmax: str = one_of("softmax", "float64", "exp", "logsumexp", "log_softmax", "zeroed again")
    selection: str = one_of("none", "none", "none", "given", "topk", "argsort", "sort")
    scattering: str = one_of("true", "false", "additive")
    miss: str | None = one_of(*[None] * 60, *MISSES)

    def __repr__(self):
        changed = (f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Program({', '.join(changed)})"

    @property
    def dtype(self):
        return torch.float64 if self.double else torch.float32

    @property
    def start(self):
        return 0 if self.write == "no cache" else self.past

    @property
    def capacity(self):
        return self.start + self.queries if self.write in ("cat", "no cache") else 3 * PAGE

    @property
    def uses_sdpa(self):
        return self.core.endswith("sdpa") and self.form in ("joined", "absorbed joined")

    @property
    def has_indexer(self):
        """A sort of which nothing is cut off is only a sort."""
        keys = self.start + self.queries if self.read == "live" else self.capacity
        return self.selection == "topk" or (self.selection.endswith("sort") and keys > TOP_K)

    @property
    def changes_gathered_rows(self):
        """The op can then not read the pool itself."""
        rotates = self.rope and self.sharing.startswith("rotated") and self.form in ("joined", "split")
        return bool(rotates and self.write in ("pages", "slots"))

    @property
    def must_lower(self):
        is_recognisable = self.rope or (self.heads > 1 and self.write in IN_PLACE)
        has_key_bias = self.projection in ("bias", "addmm") and self.form in ("joined", "split")
        bias_matters = has_key_bias and not self.uses_sdpa and (self.cap or self.sink)
        return bool(self.miss is None and is_recognisable and not bias_matters)


def inputs(p, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=p.dtype)

    def cache(width):
        if p.write in ("pages", "slots"):
            return normal(3 * p.batch + 2, PAGE, width)
        rows = p.start if p.write == "cat" else p.capacity
        return normal(*{"bsd": (p.batch, rows), "sbd": (rows, p.batch), "b1sd": (p.batch, 1, rows)}[p.layout], width)

    outputs, positions = p.heads * (p.nope + p.value), p.start + torch.arange(p.queries)
    own = (torch.arange(p.capacity) == positions[:, None]).expand(p.batch, -1, -1)
    visible = (normal(*own.shape) > -0.5) & (torch.arange(p.capacity) <= positions[:, None]) | own
    indices = torch.randint(p.start + p.queries, (p.batch, p.queries, TOP_K), generator=generator)
    indices[..., 1] = positions
    rank = 1 if p.projection == "rank one" else RANK
    return {
        "q": normal(p.batch, p.queries, p.heads, p.nope + p.rope),
        "new": normal(p.batch, p.queries, p.latent + p.rope),
        "latents": cache(p.latent), "ropes": cache(p.rope), "rows": cache(p.latent + p.rope),
        "table": torch.randperm(3 * p.batch + 2, generator=generator)[2:].view(p.batch, 3).clone(),
        "positions": positions,
        "weight": normal(outputs, p.latent) / p.latent**0.5,
        "bias": normal(outputs), "down": normal(rank, p.latent) / 4, "up": normal(outputs, rank),
        "bytes": torch.randint(-127, 128, (outputs, p.latent), generator=generator, dtype=torch.int8),
        "block scales": normal(outputs // 2, p.latent // 4) / 300,
        "temperature": normal().abs() + 2, "per head": normal(p.heads), "angles": normal(p.capacity, p.rope),
        "visible": visible, "additive": normal(*own.shape).masked_fill(~visible, p.fill),
        "padding": torch.randint(p.start + 1, (p.batch,), generator=generator),
        "indices": indices,
        "index q": normal(p.batch, p.queries, INDEX_HEADS, INDEX_WIDTH),
        "index weights": normal(p.batch, p.queries, INDEX_HEADS),
        "index new": normal(p.batch, p.queries, INDEX_WIDTH), "index keys": cache(INDEX_WIDTH),
    }  # fmt: skip


class Layer:
    """Tensors are `[batch, keys, ...]`, `[batch, heads, queries or keys, ...]` and `[batch, queries, keys]`."""

    def __init__(self, program, tensors):
        self.p, self.t, self.also_returned = program, tensors, []

    def __call__(self):
        p, t = self.p, self.t
        latent, rope = self.cached_parts()
        if p.miss == "rope of other keys":
            rope = rope.roll(1, 1)
        self.keys = latent.shape[1]
        visible, additive = self.mask()
        q = t["q"].transpose(1, 2)
        if p.scale == "query":
            q = q * SCALE
        pairs, values = self.operands(q[..., : p.nope], q[..., p.nope :], latent, rope)
        if p.miss == "cache cleared before attention":
            latent.zero_()
        if p.miss == "weight changed before attention":
            t["weight"].mul_(2)
        out = (
            self.sdpa(*pairs[0], values, visible, additive)
            if p.uses_sdpa
            else self.spelt_out(pairs, values, visible, additive)
        )
        if p.miss == "cache cleared after attention":
            latent.zero_()
        if p.form.startswith("absorbed"):
            out = torch.einsum("bhqc,hvc->bqhv", out, self.weights()[1])
        return out, self.also_returned

    def cached_parts(self):
        p, t = self.p, self.t
        if p.buffers == "two":
            latent, rope = t["new"].split([p.latent, p.rope], -1)
            return self.cached(t["latents"], latent), self.cached(t["ropes"], rope) if p.rope else None
        rows = self.cached(t["rows"], t["new"])
        if p.buffers == "rope first":
            return rows[..., p.rope :], rows[..., : p.rope]
        return rows.split([p.latent, p.rope], -1)

    def cached(self, buffer, new):
        p, positions = self.p, self.t["positions"]
        if p.write == "no cache":
            return new
        if p.write in ("pages", "slots"):
            rows = self.paged(buffer, new)
        else:
            rows = buffer.transpose(0, 1) if p.layout == "sbd" else buffer[:, 0] if p.layout == "b1sd" else buffer
            earlier = rows.clone() if p.miss == "write after read" else None
            if p.miss == "write accumulates" and p.write in IN_PLACE:
                rows.index_add_(1, positions, new)
            elif p.miss == "write skips a column" and p.write in IN_PLACE:
                rows[:, positions, 1:] = new[..., 1:]
            elif p.write == "slice":
                rows[:, p.start : p.start + p.queries] = new
            elif p.write == "narrow":
                rows.narrow(1, p.start, p.queries).copy_(new)
            elif p.write == "index_copy_":
                rows.index_copy_(1, positions, new)
            elif p.write == "index_put_":
                rows[:, positions] = new
            elif p.write == "by sequence":
                rows[torch.arange(p.batch)[:, None], positions.expand(p.batch, -1)] = new
            elif p.write == "scatter_":
                rows.scatter_(1, positions[None, :, None].expand_as(new), new)
            else:
                rows = torch.cat([rows, new], 1) if p.write == "cat" else rows.index_copy(1, positions, new)
                self.also_returned.append(rows)
            if earlier is not None and p.write != "cat":
                rows = earlier
        return rows[:, : p.start + p.queries] if p.read == "live" else rows

    def paged(self, pool, new):
        table, positions = self.t["table"], self.t["positions"]
        pages, offsets = table[:, positions // PAGE], positions % PAGE
        if self.p.write == "pages":
            pool[pages, offsets] = new
            return pool[table].flatten(1, 2)
        slots = pool.flatten(0, 1)
        slots.index_copy_(0, (pages * PAGE + offsets).flatten(), new.flatten(0, 1))
        return slots[(table[..., None] * PAGE + torch.arange(PAGE)).flatten(1)]

    def mask(self):
        p, t = self.p, self.t
        keys, positions = torch.arange(self.keys), t["positions"][:, None]
        visible, additive = keys <= positions, None
        if p.mask == "tril":
            visible = torch.ones(p.queries, self.keys, dtype=torch.bool).tril(p.start)
        elif p.mask == "window":
            visible = visible & (positions - keys < 3)
        elif p.mask == "padding":
            visible = visible & ~(keys < t["padding"][:, None, None])
        elif p.mask == "bool input":
            visible = t["visible"][..., : self.keys]
        elif p.mask == "float input" and p.selection == "none":
            visible, additive = None, t["additive"][:, None, :, : self.keys]
        if p.miss == "mask reversed" and visible is not None and p.selection == "none":
            visible = visible.flip(-1)
        if p.selection != "none":
            indices, shape = self.select(visible), (p.batch, p.queries, self.keys)
            if p.miss == "selection inverted":
                chosen = torch.ones(shape, dtype=torch.bool).scatter(-1, indices, False)
                visible = visible & chosen | (keys == positions)
            elif p.scattering == "additive":
                additive = torch.full(shape, -math.inf, dtype=p.dtype).scatter_(-1, indices, 0)[:, None]
            elif p.scattering == "true":
                visible = visible & torch.zeros(shape, dtype=torch.bool).scatter_(-1, indices, True)
            else:
                visible = ~(torch.ones(shape, dtype=torch.bool).scatter(-1, indices, False) | ~visible)
        if p.alibi and p.selection == "none":
            slopes = t["per head"][None, :, None, None] * (keys - positions)
            additive = slopes if additive is None else additive + slopes
        return None if visible is None else visible.expand(p.batch, -1, -1)[:, None], additive

    def select(self, visible):
        p, t = self.p, self.t
        if p.selection == "given":
            return t["indices"]
        keys, k = self.cached(t["index keys"], t["index new"]), min(TOP_K, self.keys)
        activation = F.gelu if p.miss == "gelu in the indexer" else F.relu
        if p.core == "matmul":
            scores = (t["index weights"][:, :, None] @ activation(t["index q"] @ keys.mT[:, None])).squeeze(2)
        else:
            products = torch.einsum("bqhd,bsd->bqhs", t["index q"], keys)
            scores = (activation(products * SCALE) * t["index weights"][..., None]).sum(2)
        smallest = p.miss == "smallest scores"
        scores = scores.masked_fill(~visible, math.inf if smallest else p.fill)
        if p.selection == "topk":
            best, indices = scores.topk(k, largest=not smallest)
        elif p.selection == "sort":
            best, indices = (part[..., :k] for part in scores.sort(dim=-1, descending=not smallest, stable=True))
        else:
            best, indices = None, scores.argsort(-1, descending=not smallest)[..., :k]
        if p.miss == "selection returned":
            self.also_returned += [indices[..., 0] + 0, best]
        return indices[..., :1] if p.miss == "selection by place" else indices

    def weights(self):
        p = self.p
        return self.t["weight"].view(p.heads, -1, p.latent).split([p.nope, p.value], 1)

    def project(self, latent):
        """Keys without their rope part, and values."""
        p, t = self.p, self.t
        weight, kind = t["weight"], p.projection
        if kind == "separate":
            return [torch.einsum("bsc,hdc->bhsd", latent, part) for part in self.weights()]
        if kind == "blocks":
            scales = t["block scales"].repeat_interleave(2, 0).repeat_interleave(4, 1)
            out = F.linear(latent, t["bytes"].to(p.dtype) * scales)
        elif kind == "scaled rows":
            out = F.linear(latent, t["bytes"].to(p.dtype)) * (t["bias"] / 300)
        elif kind == "addmm":
            out = torch.addmm(t["bias"], latent.flatten(0, 1), weight.T, beta=0.5, alpha=2).view(p.batch, self.keys, -1)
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
        if kind in ("lora", "rank one", "dora") or "adapter " in f"{p.miss} ":
            low = F.linear(latent.flip(1) if p.miss == "adapter of other rows" else latent, t["down"])
            adapted = F.linear(low.tanh() if p.miss == "nonlinear adapter" else low, t["up"]) * 0.5
            if p.miss == "adapter on the values alone":
                return self.split(out)[0], self.split(out + adapted)[1]
            gain = t["bias"] / (weight + 0.5 * t["up"] @ t["down"]).norm(dim=1) if kind == "dora" else None
            out = out + adapted if gain is None else out + ((gain - 1) * out + gain * adapted)
        by_key = torch.arange(self.keys)[:, None] * 0.1
        if p.miss == "nonlinear up-projection":
            out = F.silu(out)
        elif p.miss == "rounded up-projection":
            out = out.bfloat16().to(p.dtype)
        elif p.miss == "up-projection scaled by key":
            out = out * by_key
        elif p.miss == "bias by key":
            out = out + by_key
        return self.split(out)

    def split(self, projected):
        return projected.unflatten(-1, (self.p.heads, -1)).transpose(1, 2).split([self.p.nope, self.p.value], -1)

    def per_head(self, rope):
        p, rope = self.p, rope[:, None]
        if p.sharing == "repeat":
            rope = rope.repeat(1, p.heads, 1, 1)
        elif p.sharing == "repeat_interleave":
            rope = rope.repeat_interleave(p.heads, 1)
        else:
            rope = rope.expand(-1, p.heads, -1, -1)
        if p.sharing.startswith("rotated"):
            angles = self.t["angles"][: self.keys]
            if p.sharing == "rotated halves":
                turned = torch.cat([-rope[..., p.rope // 2 :], rope[..., : p.rope // 2]], -1)
            else:
                turned = torch.stack([-rope[..., 1::2], rope[..., ::2]], -1).flatten(-2)
            rope = rope * angles.cos() + turned * angles.sin()
        return rope * self.t["per head"][:, None, None] if p.miss == "rope per head" else rope

    def join(self, content, rope):
        if self.p.joining == "fill":
            whole = content.new_empty(*content.shape[:-1], content.shape[-1] + self.p.rope)
            whole[..., content.shape[-1] :] = rope
            whole[..., : content.shape[-1]] = content
            return whole
        return torch.cat([rope, content] if self.p.joining == "rope first" else [content, rope], -1)

    def operands(self, q, q_rope, latent, rope):
        """The pairs of queries and keys whose products add up to the scores, and the values."""
        p = self.p
        if p.form in ("joined", "split"):
            keys, values = self.project(latent)
            rope = self.per_head(rope) if p.rope else None
        else:
            keys = values = latent[:, None]
            rope = rope[:, None] if p.rope else None
            q = q if p.form == "one einsum" else torch.einsum("bhqd,hdc->bhqc", q, self.weights()[0])
            values = self.project(latent)[1] if p.form == "keys absorbed" else values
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
            pairs = [(self.join(q, q_rope), self.join(keys, rope))]
        return [(q, keys * SCALE if p.scale == "keys" else keys) for q, keys in pairs], values

    def sdpa(self, q, keys, values, visible, additive):
        p, width = self.p, values.shape[-1]
        mask = (
            visible if additive is None else additive if visible is None else additive.masked_fill(~visible, -math.inf)
        )
        if p.core == "padded sdpa" and width < q.shape[-1]:
            values = F.pad(values, (0, q.shape[-1] - width), value=float(p.miss == "values padded with 1"))
        out = F.scaled_dot_product_attention(
            q, keys, values, mask, scale=None if p.scale == "query" else SCALE, enable_gqa=True
        )
        return out if p.miss == "values padded with 1" and not p.form.startswith("absorbed") else out[..., :width]

    def product(self, left, right):
        """`left @ right`, for `[batch, heads or 1, ...]`."""
        p = self.p
        if p.core in ("bmm", "baddbmm"):
            left, right = left.flatten(0, 1), right.expand(-1, p.heads, -1, -1).flatten(0, 1)
            unread = left.new_full((1, 1, 1), math.nan)
            out = torch.bmm(left, right) if p.core == "bmm" else torch.baddbmm(unread, left, right, beta=0)
            return out.view(p.batch, p.heads, p.queries, -1)
        if p.core == "multiply":
            return (left[..., None] * right[:, :, None]).sum(-2)
        if p.core == "einsum":
            out = torch.einsum(f"bhqd,bhds->{p.order}", left, right)
            return out.permute([p.order.index(axis) for axis in "bhqs"])
        return left @ right

    def spelt_out(self, pairs, values, visible, additive):
        p, t = self.p, self.t
        (q, keys), *rest = pairs
        if p.form == "one einsum":
            scores = torch.einsum("bhqd,bsc,hdc->bhqs", q, keys[:, 0], self.weights()[0])
        else:
            scores = self.product(q, keys.mT)
        for other_q, other_keys in rest:
            scores = scores + self.product(other_q, other_keys.mT)
        if p.miss == "query changed after scores":
            t["q"].zero_()
        scores = self.masked(self.scaled(scores), visible, additive)
        if p.miss == "mask changed after use":
            t["visible"].fill_(True)
            t["additive"].zero_()
        weights = self.normalised(scores, visible)
        if p.form == "one einsum":
            return torch.einsum("bhqs,bsc,hvc->bqhv", weights, values[:, 0], self.weights()[1])
        return self.product(weights, values)

    def scaled(self, scores):
        p, t = self.p, self.t
        if p.scale == "scores":
            scores = SCALE * scores
        elif p.scale == "divide":
            scores = scores / math.sqrt(p.nope + p.rope)
        elif p.scale == "tensor":
            scores = scores / t["temperature"]
        elif p.scale == "per head":
            scores = t["per head"][:, None, None] * scores
        if p.miss == "squared scores":
            scores = scores * scores * 0.1
        elif p.miss == "scores scaled by key":
            scores = scores * torch.linspace(0, 1, self.keys)
        elif p.miss == "negated scores":
            scores = -scores
        return CAP * torch.tanh(scores / CAP) if p.cap else scores

    def masked(self, scores, visible, additive):
        p = self.p
        fill = -2.0 if p.miss == "finite fill" else p.fill
        if additive is not None:
            scores = scores + additive
        if visible is None:
            pass
        elif p.hiding == "where":
            scores = torch.where(visible, scores, fill)
        elif p.hiding == "add":
            scores += torch.zeros(visible.shape, dtype=p.dtype).masked_fill(~visible, fill)
        elif p.hiding == "subtract":
            scores = scores - (1 - visible.to(p.dtype)) * min(-fill, 1e30)
        else:
            scores = (
                scores.masked_fill(~visible, fill)
                if p.hiding == "masked_fill"
                else scores.masked_fill_(visible == 0, fill)
            )
        if p.miss == "cap after mask":
            return scores.tanh()
        return scores / self.t["temperature"] if p.miss == "scale after mask" else scores

    def normalised(self, scores, visible):
        p = self.p
        # Over other axes a whole run may be hidden, where eager gives NaN or an average.
        dim = {"softmax over queries": -2, "softmax over heads": 1}.get(p.miss, -1)
        if p.sink:
            scores = torch.cat([scores, self.t["per head"][:, None, None].expand(p.batch, -1, p.queries, 1)], -1)
        if p.miss == "shift by key":
            scores = scores - torch.linspace(0, 2, scores.shape[-1])
        if p.softmax == "exp" or p.miss == "normalised over another axis":
            powers = (scores - scores.max(dim, keepdim=True).values).exp()
            weights = powers / powers.sum(1 if p.miss == "normalised over another axis" else dim, keepdim=True)
        elif p.softmax == "logsumexp":
            weights = torch.exp(scores - scores.logsumexp(dim).unsqueeze(dim))
        elif p.softmax == "log_softmax":
            weights = scores.log_softmax(dim).exp()
        else:
            weights = F.softmax(scores, dim, dtype=torch.float64 if p.softmax == "float64" else None).to(p.dtype)
        weights = weights[..., :-1] if p.sink else weights
        if p.softmax == "zeroed again" and visible is not None and p.hiding != "subtract":
            weights = weights.masked_fill(~visible, 0)
        if p.miss == "weights zeroed":
            weights = weights.masked_fill(torch.arange(self.keys) == 0, 0)
        elif p.miss == "weights scaled by key":
            weights = weights * torch.linspace(0, 1, self.keys)
        elif p.miss == "weights returned":
            self.also_returned.append(weights)
        return weights

"""Attention over a latent cache: over a range of keys, or over selected ones."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import formats
from .checks import FLOATS, INTEGERS, expect, expect_nonzero, expect_one_of, expect_together
from .op import added, arguments, define
from .reader import BLOCK_ELEMENTS, Queries, Reader
from .weights import Weight

FORMS = ("auto", "absorbed", "expanded")
_KEY_BLOCK = 1024


def _relative(scores: Tensor, top: Tensor) -> Tensor:
    return (scores - top.masked_fill(top == -torch.inf, 0)).exp()


class _Partial(NamedTuple):
    """Attention over some keys. The two terms of its log-sum-exp stay apart, as a huge `top` would absorb the other."""

    out: Tensor
    top: Tensor  # the largest score
    total: Tensor  # the sum of exp(score - top): 0 without keys, and otherwise at least 1

    @classmethod
    def of(cls, out: Tensor, lse: Tensor) -> "_Partial":
        return cls(out, lse, (lse != -torch.inf).to(lse.dtype))

    @property
    def lse(self) -> Tensor:
        return self.top + self.total.log()

    def merge(self, other: "_Partial") -> "_Partial":
        top = torch.maximum(self.top, other.top)
        ours, theirs = (part.total * _relative(part.top, top) for part in (self, other))
        total = ours + theirs
        ours, theirs = ((weight / total.clamp_min(1))[..., None] for weight in (ours, theirs))
        return _Partial(self.out * ours + other.out * theirs, top, total)

    def with_sinks(self, sinks: Tensor) -> Tensor:
        share = torch.sigmoid(self.top - sinks + self.total.log())
        return self.out * share.masked_fill(self.total == 0, 0)[..., None]


def merge_partials(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Combine attention over two disjoint sets of keys. Either or both may be empty."""
    merged = _Partial.of(out, lse).merge(_Partial.of(other_out, other_lse))
    return merged.out, merged.lse


def apply_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Let one more logit per head, which has no value, share the softmax."""
    return _Partial.of(out, lse).with_sinks(sinks)


@arguments
class Attention(Reader):
    """Returns the output `[batch, queries, heads, value width]` and the log-sum-exp `[batch, queries, heads]`.

    With `key_weight` `[heads, q width, latent]` and `value_weight` `[heads, value width, latent]`, keys and values
    are those projections of the latent. Without them `q` is already absorbed and the values are the latents.
    `form` says where the projections are applied, which changes cost and rounding only. The log-sum-exp is natural
    and leaves `sinks` `[heads]` out. A query with no visible key gives 0 and -inf.
    With a `weight_format`, the two weights are codes, whose scales are `key_scales` and `value_scales`.
    """

    returns = "(Tensor, Tensor)"

    q_rope: Tensor | None
    latent_cache: Tensor
    rope_cache: Tensor | None
    scale: float
    key_weight: Tensor | None = None
    value_weight: Tensor | None = None
    sinks: Tensor | None = None
    softcap: float | None = None
    form: str = "auto"
    key_scales: list[Tensor] | None = added(None)
    value_scales: list[Tensor] | None = added(None)
    weight_format: str = added("")

    @property
    def up_projections(self) -> tuple[Weight, Weight] | None:
        """To the keys and to the values."""
        if self.key_weight is None or self.value_weight is None:
            return None
        keys = Weight.of(self.key_weight, self.key_scales, self.weight_format)
        return keys, Weight.of(self.value_weight, self.value_scales, self.weight_format)

    @property
    def cache(self) -> Tensor:
        return self.latent_cache

    @property
    def latent_width(self) -> Any:
        return (self.up_projections or [self.q])[0].shape[-1]

    @property
    def rope_width(self) -> Any:
        return 0 if self.q_rope is None else self.q_rope.shape[-1]

    @property
    def value_width(self) -> Any:
        return self.latent_width if self.value_weight is None else self.value_weight.shape[1]

    @property
    def cache_row(self) -> tuple[Any, ...]:
        return (self.latent_width,)

    @property
    def accumulator(self) -> torch.dtype:
        return torch.promote_types(self.q.dtype, torch.float32)

    @property
    def cap(self) -> float | None:
        """`softcap`, within a range where dividing by it is safe. A cap beyond either end acts as that end does."""
        limits = torch.finfo(self.accumulator)
        return None if self.softcap is None else min(max(float(self.softcap), limits.tiny**0.5), limits.max**0.75)

    def check(self) -> None:
        expect("q", self.q, ("batch", "queries", "heads", "width"), FLOATS)
        heads, width = self.q.shape[2:]
        expect_one_of("form", self.form, FORMS)
        formats.expect_format(self.cache_format, formats.attention_formats())
        expect_together(key_weight=self.key_weight, value_weight=self.value_weight)
        if weights := self.up_projections:
            weights[0].check("key_weight", (heads, width, "latent"), self.q)
            weights[1].check("value_weight", (heads, "value width", self.latent_width), self.q)
            expect_nonzero("value_weight's value width", self.value_width)
        elif self.key_scales or self.value_scales or self.weight_format:
            raise ValueError("scales and a weight_format need key_weight and value_weight")
        formats.check_cache("latent_cache", self.latent_cache, self.cache_format, self.cache_row)
        expect_together(q_rope=self.q_rope, rope_cache=self.rope_cache)
        expect("q_rope", self.q_rope, (*self.q.shape[:3], "rope width"), [self.q.dtype])
        if self.rope_cache is not None:
            formats.check_rope_cache(self.rope_cache, self.latent_cache, self.cache_format, (self.rope_width,))
        expect("sinks", self.sinks, (heads,), FLOATS)
        if self.softcap is not None and not self.softcap > 0:
            raise ValueError(f"softcap is {self.softcap}; it must be positive")
        if self.form == "expanded" and self.key_weight is None:
            raise ValueError("the expanded form needs key_weight and value_weight")

    def empty_outputs(self) -> tuple[Tensor, Tensor]:
        rows = self.q.shape[:3]
        return self.q.new_empty((*rows, self.value_width)), self.q.new_empty(rows, dtype=self.accumulator)

    def reference(self) -> tuple[Tensor, Tensor]:
        out, lse = self.empty_outputs()
        out.zero_()
        lse.fill_(-torch.inf)
        if self.has_keys and lse.numel() and self._elements_per_query():
            for sequence in self.sequences():
                for queries in sequence.blocks(self._elements_per_query()):
                    block = self._attend(queries)
                    queries.of(lse).copy_(block.lse if lse.ndim == 3 else torch.stack([block.lse, block.top], -1))
                    queries.of(out).copy_(block.out if self.sinks is None else block.with_sinks(self.sinks))
        return out, lse

    def _elements_per_query(self) -> int:
        raise NotImplementedError

    def _attend(self, queries: Queries) -> _Partial:
        raise NotImplementedError

    def _rows(self, where: tuple[Tensor, Tensor], used: Tensor) -> tuple[Tensor, Tensor | None]:
        """Latent and rope rows. Unused ones become 0, because they may hold NaN."""
        latent = formats.read_rows(self.latent_cache, self.cache_format, self.latent_width, where)
        if self.rope_cache is None or not self.rope_width:
            return self._zero_unused(latent, used), None
        rope = formats.typed_rope(self.rope_cache, self.cache_format)[where]
        return self._zero_unused(latent, used), self._zero_unused(rope, used)

    def _zero_unused(self, rows: Tensor, used: Tensor) -> Tensor:
        return rows.to(self.accumulator).masked_fill_(~used.view(*used.shape, *[1] * (rows.ndim - used.ndim)), 0)

    def _absorb(self, q: Tensor) -> Tensor:
        if weights := self.up_projections:
            q = weights[0].project_heads(q.transpose(0, 1), transposed=True).transpose(0, 1)
        return q.to(self.accumulator)

    def _project(self, mixed: Tensor) -> Tensor:
        if weights := self.up_projections:
            return weights[1].project_heads(mixed.to(self.q.dtype).transpose(0, 1)).transpose(0, 1)
        return mixed

    def _softmax(self, products: Tensor, visible: Tensor, bias: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        """The probabilities, and the `top` and `total` of a `_Partial`."""
        scores = products * self.scale
        if (cap := self.cap) is not None:
            scores = torch.tanh(scores / cap) * cap
        scores = (scores + bias).to(self.accumulator).masked_fill_(~visible, -torch.inf)
        top = scores.amax(-1)
        weights = _relative(scores, top[..., None])
        total = weights.sum(-1)
        return weights.div_(total.clamp_min(1)[..., None]), top, total


@define
class MlaAttention(Attention):
    """Attends to every visible key. It never writes, and never sees a slot mapping."""

    name = counted_as = "mla_attention"

    def check(self) -> None:
        super().check()
        self.check_addressing(mask_heads=self.q.shape[2])

    def _elements_per_query(self) -> int:
        # Expansion is repeated for each block of queries, so those blocks are long.
        return 1024 if self.form == "expanded" else self.q.shape[2] * max(_KEY_BLOCK, self.latent_width)

    def _attend(self, queries: Queries) -> _Partial:
        expanded = self.form == "expanded"
        q = queries.of(self.q).to(self.accumulator) if expanded else self._absorb(queries.of(self.q))
        out = q.new_zeros((*q.shape[:2], self.value_width if expanded else self.latent_width))
        top, total = q.new_full(q.shape[:2], -torch.inf), q.new_zeros(q.shape[:2])
        first, last = self.span(queries)
        step = min(_KEY_BLOCK, max(1, BLOCK_ELEMENTS // (q.shape[1:].numel() or 1))) if expanded else _KEY_BLOCK
        for block in range(first, last, step):
            keys = torch.arange(block, min(block + step, last), device=self.device)
            visible, bias = self.visibility(queries, keys[None])
            latent, rope = self._rows(self.locate(queries.sequence, keys), visible.any(0).any(0))
            key, value = self._expand(latent) if expanded else (latent[None], latent[None])
            for part in queries.blocks(q.shape[1] * step):
                rows = slice(part.tokens.start - queries.tokens.start, part.tokens.stop - queries.tokens.start)
                if not visible[rows].any():
                    continue
                products = torch.einsum("qhd,hkd->qhk", q[rows], key)
                if self.q_rope is not None and rope is not None:
                    products += part.of(self.q_rope).to(self.accumulator) @ rope.T
                part_bias = bias[rows] if isinstance(bias, Tensor) else bias
                weights, *sums = self._softmax(products, visible[rows], part_bias)
                new = _Partial(torch.einsum("qhk,hkd->qhd", weights, value), *sums)
                out[rows], top[rows], total[rows] = _Partial(out[rows], top[rows], total[rows]).merge(new)
        return _Partial(out if expanded else self._project(out), top, total)

    def _expand(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        assert self.up_projections is not None
        latent = latent.to(self.q.dtype).expand(self.q.shape[2], -1, -1)
        key, value = (weight.project_heads(latent) for weight in self.up_projections)
        return key.to(self.accumulator), value.to(self.accumulator)


@define
class SparseAttention(Attention):
    """Attends to those of the keys `indices` `[batch, queries, k]` that are visible, in whatever order they come.

    An index outside the sequence, such as -1, selects nothing. A repeated index counts once; `distinct` promises
    that none repeats and saves the search, or with the absorbed form lets each count. With a `value_cache`, keys and
    values are stored per head. `with_maximum` makes the second result `[batch, queries, heads, 2]`: the log-sum-exp,
    and the largest score. `unrounded` leaves the output in the log-sum-exp's type, for a caller who merges it.
    """

    name = counted_as = "sparse_attention"

    indices: Tensor
    value_cache: Tensor | None = None
    distinct: bool = False
    with_maximum: bool = added(False)
    unrounded: bool = added(False)

    @property
    def value_width(self) -> Any:
        return super().value_width if self.value_cache is None else self.value_cache.shape[-1]

    @property
    def cache_row(self) -> tuple[Any, ...]:
        return super().cache_row if self.value_cache is None else tuple(self.q.shape[2:])

    def check(self) -> None:
        super().check()
        self.check_addressing(mask_heads=1)
        expect("indices", self.indices, (*self.q.shape[:2], "k"), INTEGERS)
        if self.unrounded and self.key_weight is not None:
            raise ValueError("an unrounded output takes no key_weight, since the projections round")
        if self.value_cache is not None:
            expect("value_cache", self.value_cache, (*self.cache.shape[:3], "value width"), FLOATS)
            expect_nonzero("value_cache's value width", self.value_width)
            if self.key_weight is not None or self.rope_cache is not None:
                raise ValueError("keys stored per head take no key_weight and no rope_cache")

    def empty_outputs(self) -> tuple[Tensor, Tensor]:
        out, lse = super().empty_outputs()
        out = lse.new_empty(out.shape) if self.unrounded else out
        return out, lse.new_empty((*lse.shape, 2)) if self.with_maximum else lse

    def keys_to_read(self, sequence: Queries) -> Iterator[tuple[Queries, Tensor]]:
        return ((queries, queries.of(self.indices)) for queries in sequence.blocks(self.indices.shape[2]))

    def pages_in_use(self, queries: Queries) -> Tensor:
        keys = queries.of(self.indices)
        return (keys[self.visibility(queries, keys)[0][:, 0]] // self.cache.shape[1]).unique()

    def _elements_per_query(self) -> int:
        heads = self.q.shape[2]
        per_key = max(heads, self.latent_width) if self.value_cache is None else heads * self.latent_width
        return self.indices.shape[2] * per_key

    def _attend(self, queries: Queries) -> _Partial:
        keys = queries.of(self.indices).sort().values
        visible, bias = self.visibility(queries, keys)
        if not self.distinct:
            visible[:, 0, 1:] &= keys[:, 1:] != keys[:, :-1]
        where = self.locate(queries.sequence, keys)
        key, rope = self._rows(where, visible[:, 0])
        q = self._absorb(queries.of(self.q))
        if self.value_cache is not None:
            weights, *sums = self._softmax(torch.einsum("qhd,qkhd->qhk", q, key), visible, bias)
            value = self._zero_unused(self.value_cache[where], visible[:, 0])
            return _Partial(torch.einsum("qhk,qkhd->qhd", weights, value), *sums)
        products = q @ key.mT
        if self.q_rope is not None and rope is not None:
            products += queries.of(self.q_rope).to(self.accumulator) @ rope.mT
        weights, *sums = self._softmax(products, visible, bias)
        return _Partial(self._project(weights @ key), *sums)

"""Inputs for the ops, and float64 oracles that share no code with the references or the kernels."""

import dataclasses
import itertools
from unittest import mock

import torch

from latentc.ir import IndexerTopk, MlaAttention, SparseAttention, formats
from latentc.kernels.launchers import CardLauncher, InterpretingLauncher
from latentc.lowering import dispatch, run_with

NAN = float("nan")
# Relative error in the Euclidean norm of a whole tensor. The worst of many rows gets twice that.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
# Absolute error of a log-sum-exp, by the coarsest type that an operand of the scores is rounded to on the way. Such a
# rounding moves a score of a few units by at most a few of its steps. Without one, only fp32 sums round.
LSE_TOLERANCE = {torch.float32: 5e-5, torch.float16: 4 * 2.0**-10, torch.bfloat16: 4 * 2.0**-7}


@dataclasses.dataclass
class Runner:
    """Runs an op whose tensors are on the CPU with one kind of kernels, and brings the results back."""

    kernels: str

    @property
    def device(self):
        return torch.device("cuda", 0) if self.kernels == "triton" else torch.device("cpu")

    def placed(self, op, storages=None):
        storages = {} if storages is None else storages
        given = {name: self._place(value, storages) for name, value in vars(op).items()}
        return dataclasses.replace(op, **given | dict(kernels=self.kernels))

    def __call__(self, op, checks=True):
        placed = self.placed(op, storages := {})
        if checks and self.kernels == "triton":
            # A call on another copy leaves a plan, so that the result is the plan's.
            with mock.patch.object(dispatch, "CALLS_BEFORE_PLANNING", 0):
                op.overload(**vars(self.placed(op)))
        if checks:
            result = op.overload(**vars(placed))
        elif self.kernels == "reference":
            result = placed.reference()
        else:
            result = run_with(placed, CardLauncher(self.device) if self.kernels == "triton" else InterpretingLauncher())
        for original, copy in storages.values():
            original.copy_(copy)
        return tuple(t.cpu() for t in result) if isinstance(result, tuple) else result

    def _place(self, tensor, storages):
        """Whole storages move, so that strides, shared buffers and guard bytes stay as they are."""
        if isinstance(tensor, list):
            return [self._place(item, storages) for item in tensor]
        if self.device.type == "cpu" or not isinstance(tensor, torch.Tensor):
            return tensor
        storage = tensor.untyped_storage()
        _, copy = storages.setdefault(storage.data_ptr(), (storage, storage.to(device=self.device)))
        empty = torch.empty(0, dtype=tensor.dtype, device=self.device)
        return empty.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())


def assert_near(got, want, dtype):
    assert got.shape == want.shape
    error = got.double() - want
    assert error.norm() <= TOLERANCE[dtype] * want.norm()
    underflow = torch.finfo(dtype).tiny * torch.finfo(dtype).eps * want.shape[-1] ** 0.5
    wrong = ~(error.norm(dim=-1) <= 2 * TOLERANCE[dtype] * want.norm(dim=-1) + underflow)
    assert not wrong.any(), f"{int(wrong.sum())} rows are wrong, the first at {wrong.nonzero()[0].tolist()}"


def assert_attention(result, want, dtype, score_dtype=None):
    (out, lse), (want_out, want_lse) = result, want
    assert_near(out, want_out, dtype)
    empty = want_lse == -torch.inf
    assert torch.equal(lse == -torch.inf, empty)
    assert not out[empty].any()
    assert_near(lse[~empty], want_lse[~empty], dtype)
    # Tensor cores truncate their fp32 sums, by up to 2^-23 in each of a product's 36 steps.
    torch.testing.assert_close(lse.double(), want_lse.double(), atol=LSE_TOLERANCE[score_dtype or dtype], rtol=1e-5)


def assert_attends(run, op, want):
    """Runs `op`, holds it to the bounds that its arithmetic allows, and returns its result."""
    rounds = op.key_weight is not None or (op.cache_format == formats.PLAIN and op.cache.dtype != op.q.dtype)
    result = run(op)
    assert_attention(result, want, op.q.dtype, op.q.dtype if rounds else torch.float32)
    return result


def assert_ramp(result, want, dtype):
    """For a case with `ramp`. Weights and sums are exact, so each value is only rounded as it is stored."""
    (out, lse), (want_out, want_lse) = result, want
    torch.testing.assert_close(out.double(), want_out, atol=0, rtol=max(2 * torch.finfo(dtype).eps, 1e-5))
    torch.testing.assert_close(lse.double(), want_lse, atol=1e-5, rtol=0)


def block_table(sequences, capacity, page_size):
    """Shuffled, with one page that nobody owns. None for a contiguous cache."""
    if page_size is None:
        return None
    columns = -(-capacity // page_size)
    return torch.randperm(sequences * columns + 1)[:-1].view(sequences, columns).int()


def slots_of(lengths, capacity, table, page_size):
    """The slots of every sequence's tokens, one sequence after another."""
    if table is None:
        return torch.cat([i * capacity + torch.arange(n) for i, n in enumerate(lengths)])
    pages = [
        table[i, torch.arange(n) // page_size] * page_size + torch.arange(n) % page_size for i, n in enumerate(lengths)
    ]
    return torch.cat(pages).long()


def poisoned_cache(rows, lengths, capacity, table, page_size):
    """A cache of NaN that holds the first `lengths[i]` of `rows[i]`."""
    shape = (len(lengths), capacity) if table is None else (table.numel() + 1, page_size)
    cache = torch.full((*shape, *rows.shape[2:]), NAN if rows.is_floating_point() else 0xFF, dtype=rows.dtype)
    live = torch.cat([rows[i, :n] for i, n in enumerate(lengths)])
    cache.flatten(0, 1)[slots_of(lengths, capacity, table, page_size)] = live
    return cache


def pack_e4m3(values, group, floor_scale):
    """An independent packer: codes by search in a table, scales by counting. Returns bytes, scales and values."""
    steps = [m * 2.0**-9 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)][:127]
    table = torch.tensor(steps, dtype=torch.float64)
    codes, scales, decoded = [], [], []
    for part in values.double().split(group, -1):
        needed = (part.abs().amax(-1, keepdim=True) / 448).clamp_min(floor_scale)
        scale = 2.0 ** (-40.0 + (2.0 ** torch.arange(-40.0, 128.0).double() < needed).sum(-1, keepdim=True).double())
        distance = ((part / scale).abs()[..., None] - table).abs()
        nearest = distance == distance.amin(-1, keepdim=True)
        code = (nearest * (2 - torch.arange(127) % 2)).argmax(-1)  # the even code wins a tie
        codes.append((code + 128 * part.signbit()).to(torch.uint8))
        scales.append(scale.float())
        decoded.append(table[code].copysign(part) * scale)
    return torch.cat(codes, -1), torch.cat(scales, -1), torch.cat(decoded, -1)


def pack_fp8_rows(latent, rope):
    codes, scales, decoded = pack_e4m3(latent, 128, 1e-4)
    return torch.cat([codes, scales.view(torch.uint8), rope.bfloat16().view(torch.uint8)], -1), decoded


def to_fp8_pages(rows):
    """From `[pages, page size, codes + scale]` to a page's codes followed by its scales."""
    return torch.cat([rows[..., :-4].flatten(1), rows[..., -4:].flatten(1)], 1).view(rows.shape)


def pack_with_exponents(rows, cache_format):
    """The pages that hold `rows` `[pages, page size, width]`, and the values that they decode to."""
    group, floor, tail = {
        "fp8_row_ue8m0": (32, 1e-4, 0), "fp8_page_v4": (64, 1e-4, 64), "fp8_page_ue8m0": (rows.shape[-1], 1e-4 / 448, 0)
    }[cache_format]  # fmt: skip
    coded, kept = rows[..., : rows.shape[-1] - tail], rows[..., rows.shape[-1] - tail :].bfloat16()
    codes, scales, decoded = pack_e4m3(coded, group, floor)
    exponents = (scales.log2() + 127).to(torch.uint8)
    while exponents.shape[-1] % 4:
        exponents = torch.cat([exponents, exponents[..., -1:]], -1)
    fields = [torch.cat([codes, kept.contiguous().view(torch.uint8)], -1) if tail else codes, exponents]
    joined = torch.cat([field.flatten(1) if "page" in cache_format else field for field in fields], -1)
    return joined.view(*rows.shape[:2], -1), torch.cat([decoded, kept.double()], -1)


def pack_fp4_rows(rows):
    """An independent packer, by search in tables. Returns the rows' bytes and the values that they decode to."""

    def nearest(wanted, table):
        distance = (wanted[..., None] - table).abs()
        return ((distance == distance.amin(-1, keepdim=True)) * (2 - torch.arange(len(table)) % 2)).argmax(-1)

    steps = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    scales, groups = torch.arange(127).byte().view(formats.FP8).double(), rows.double().unflatten(-1, (-1, 16))
    scale = nearest((groups.abs().amax(-1, keepdim=True) / 6).clamp(2.0**-9, 448), scales)
    code = nearest((groups.abs() / scales[scale]).clamp_max(6), steps)
    signed = (code + 8 * groups.signbit()).flatten(-2)
    packed = torch.cat([signed[..., ::2] + 16 * signed[..., 1::2], scale[..., 0]], -1).byte()
    return packed, (steps[code].copysign(groups) * scales[scale]).flatten(-2)


def pack_as(rows, cache_format):
    return pack_fp4_rows(rows) if cache_format == formats.FP4_ROW else pack_with_exponents(rows, cache_format)


def layout(lengths, queries, capacity, mask=None, heads=1, left_pad=0):
    """The arguments that place and bound the queries, each query's sequence, and the bias that they amount to.

    A list of `queries` makes the batch ragged, with two tokens of padding. A function as `mask` makes the mask from its
    full shape.
    """
    if isinstance(queries, list):
        owner = torch.tensor([[i for i, n in enumerate(queries) for _ in range(n)] + [0, 0]])
        end = torch.tensor([[n - q + j + 1 for n, q in zip(lengths, queries, strict=True) for j in range(q)] + [0, 0]])
        arguments = {"query_start_loc": torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32)}
    else:
        owner = torch.arange(len(lengths))[:, None].expand(-1, queries)
        end, arguments = torch.tensor(lengths)[:, None] - queries + 1 + torch.arange(queries), {}
    key = torch.arange(capacity)
    arguments["key_end"] = end.int()
    bias = torch.where((key < end[..., None]) & (key >= left_pad), 0.0, -torch.inf).double()[:, :, None]
    if left_pad:
        arguments["key_start"] = torch.tensor([[left_pad]], dtype=torch.int32)
    if callable(mask):
        given = arguments["mask"] = mask((*end.shape, 1, capacity))
        visible = given if given.dtype == torch.bool else given > torch.finfo(given.dtype).min
        bias = bias + torch.where(visible, 0 if given.dtype == torch.bool else given.double(), -torch.inf)
    elif mask:
        keep = torch.rand(*end.shape, heads if mask == "per head" else 1, capacity) > 0.4
        extra = torch.randn(keep.shape) * (mask == "additive")
        additive = extra.masked_fill(~keep, torch.finfo(torch.float32).min)
        arguments["mask"] = additive if mask == "additive" else keep
        effect = extra.masked_fill(~keep, -torch.inf)
        if mask == "holes":
            arguments["holes"] = torch.rand(end.shape) > 0.5
            effect = effect.where(arguments["holes"][..., None, None], 0.0)
        bias = bias + effect
    return arguments, owner, bias


def attention_case(
    lengths=(37, 150, 5), queries=1, heads=4, latent=32, rope=16, page_size=16, dtype=torch.float32, *,
    projected=None, form="auto", mask=None, left_pad=0, sinks=False, softcap=None, one_buffer=False, fp8=False,
    selected=None, per_head=None, scale=0.2, cache_dtype=None, oracle=True, ramp=False,
):  # fmt: skip
    """An attention op and its right result. `projected` and `per_head` are the key and value widths of a head.

    With `ramp`, queries are 0 and key p has one small integer, in column p. The output then lists the keys that were
    read, and the log-sum-exp counts them, so that one wrong key among thousands shows in any type.
    """
    capacity, sequences = max(lengths) + 3, len(lengths)
    table = block_table(sequences, capacity, page_size)
    arguments, owner, bias = layout(lengths, queries, capacity, mask, heads, left_pad)

    def stored(rows):
        return poisoned_cache(rows, lengths, capacity, table, page_size)

    latents, ropes = (torch.randn(sequences, capacity, width).to(cache_dtype or dtype) for width in (latent, rope))
    if ramp:
        position = torch.arange(capacity)
        height = 1 + (position // (projected[1] if projected else latent) + torch.arange(sequences)[:, None]) % 7
        latents = torch.zeros_like(latents)
        latents[:, position, position % latent] = height.to(latents.dtype)
    if fp8:
        ropes = ropes.bfloat16()
        packed, latents = pack_fp8_rows(latents, ropes)
        caches = formats.split_fp8_rows(stored(packed), latent)
        arguments["cache_format"] = formats.FP8_ROW
    elif one_buffer:
        caches = stored(torch.cat([latents, ropes], -1)).split([latent, rope], -1)
    else:
        caches = stored(latents), stored(ropes)
    keys = values = latents.double()[:, :, None].expand(-1, -1, heads, -1)
    if projected:
        weights = [(torch.randn(heads, width, latent) / latent**0.5).to(dtype) for width in projected]
        if ramp:
            folded = (torch.arange(latent) + torch.arange(heads)[:, None, None]) % projected[1]
            weights[1] = (folded == torch.arange(projected[1])[:, None]).to(dtype)
        arguments.update(key_weight=weights[0], value_weight=weights[1], form=form)
        keys, values = (torch.einsum("skc,hdc->skhd", latents.double(), weight.double()) for weight in weights)
    if per_head:
        keys, values = (torch.randn(sequences, capacity, heads, width).to(dtype) for width in per_head)
        by_head = [stored(rows).transpose(1, 2).contiguous().transpose(1, 2) for rows in (keys, values)]
        caches, rope = (by_head[0], None), 0
        arguments.update(value_cache=by_head[1], form=form)
    whole_q = (torch.zeros if ramp else torch.randn)(*owner.shape, heads, keys.shape[-1] + rope)
    q, q_rope = whole_q.to(dtype).split([keys.shape[-1], rope], -1)
    if sinks is not False:
        arguments["sinks"] = 2 * torch.randn(heads) if sinks is True else torch.tensor(sinks).repeat(heads)[:heads]
    if selected:
        arguments["indices"] = torch.randint(-2, capacity + 2, (*owner.shape, selected), dtype=torch.int32)
        chosen = (arguments["indices"][..., None] == torch.arange(capacity)).any(-2)
        bias = bias.masked_fill(~chosen[:, :, None], -torch.inf)
    op = (SparseAttention if selected else MlaAttention)(
        q=q, q_rope=q_rope if rope else None, latent_cache=caches[0], rope_cache=caches[1] if rope else None,
        scale=scale, block_table=table, softcap=softcap, **arguments,
    )  # fmt: skip
    if not oracle:
        return op, None

    out = torch.zeros(*q.shape[:3], values.shape[-1], dtype=torch.float64)
    lse = torch.zeros(q.shape[:3], dtype=torch.float64)
    for sequence in range(sequences):
        mine = owner == sequence
        scores = torch.einsum("qhd,khd->qhk", q[mine].double(), keys[sequence].double())
        scores = scale * (scores + (q_rope[mine].double() @ ropes[sequence].double().T if rope else 0))
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        # A bias rounds the scores as it does in fp32, which for a huge one leaves nothing of them.
        scores = (scores + bias[mine]).float().double() if callable(mask) else scores + bias[mine]
        lse[mine] = scores.logsumexp(-1)
        sink = op.sinks.double() if sinks is not False else torch.full((heads,), -torch.inf)
        logits = torch.cat([scores, sink.expand(scores.shape[:2])[..., None]], -1)
        probabilities = logits.softmax(-1)[..., :-1].nan_to_num(0.0)
        out[mine] = torch.einsum("qhk,khd->qhd", probabilities, values[sequence].double())
    return op, (out, lse)


def biases(*values, dtype=torch.float32):
    """A `mask` that gives the keys these biases in turn."""
    return lambda shape: torch.tensor(values, dtype=dtype).repeat(shape[-1])[: shape[-1]].expand(shape)


_LARGEST = torch.finfo(torch.float32).max
# Arguments of `attention_case`.
EXTREMES = {
    "keys forced by the largest bias": dict(mask=biases(0, 0, _LARGEST, -_LARGEST, -1e9, 0, 0)),
    "-1e9 on every key": dict(mask=biases(-1e9)),
    "biases just above the minimum": dict(mask=biases(-3e38, -_LARGEST, -3.3e38)),
    "sinks as large as the biases": dict(mask=biases(-1e9), sinks=[-1e9, _LARGEST, -_LARGEST, -torch.inf]),
    "huge sinks": dict(sinks=[_LARGEST, -_LARGEST, 1e9, -torch.inf]),
    "tiny cap": dict(softcap=1e-50, ramp=True),
    "cap of 1000": dict(softcap=1e3),
    "huge cap, with a bias": dict(softcap=1e6, mask="additive"),
    "cap beyond fp32": dict(softcap=1e300),
    "scale of 0": dict(scale=0.0),
    "scale that is 0 in fp32": dict(scale=1e-50),
    "negative scale, with a cap and a bias": dict(scale=-0.07, softcap=3.0, mask="additive"),
}


def indexer_case(
    lengths=(37, 300, 5), queries=1, heads=16, width=32, page_size=16, dtype=torch.float32, k=8, *,
    mask=None, left_pad=0, fp8=False, fp8_query=False, scaled=False,
):  # fmt: skip
    """An indexer op and the right score of every key, -inf where it is hidden."""
    capacity, sequences = max(lengths) + 3, len(lengths)
    table = block_table(sequences, capacity, page_size)
    arguments, owner, bias = layout(lengths, queries, capacity, mask, 1, left_pad)
    rows = keys = torch.randn(sequences, capacity, width).to(dtype)
    if fp8:
        codes, scales, keys = pack_e4m3(keys, width, 1e-4 / 448)
        rows = torch.cat([codes, scales.view(torch.uint8)], -1)
    cache = poisoned_cache(rows, lengths, capacity, table, page_size)
    factors = torch.ones(sequences, capacity, 1)
    if scaled:
        # Keys in plain e4m3, and a scale of either sign in a cache of its own.
        cache, keys, factors = cache.to(formats.FP8), keys.to(formats.FP8), torch.randn_like(factors)
        arguments["scale_cache"] = poisoned_cache(factors, lengths, capacity, table, page_size)[..., 0]
    q, weights = torch.randn(*owner.shape, heads, width), torch.randn(*owner.shape, heads)
    op = IndexerTopk(
        q=q.to(formats.FP8 if fp8_query else dtype), weights=weights, key_cache=to_fp8_pages(cache) if fp8 else cache,
        k=k, block_table=table, cache_format=formats.FP8_PAGE if fp8 else formats.PLAIN, **arguments,
    )  # fmt: skip
    scores = bias[:, :, 0].clone()
    for sequence in range(sequences):
        mine = owner == sequence
        products = (op.q.double()[mine] @ keys[sequence].double().T).relu() * factors[sequence].T
        scores[mine] += torch.einsum("qh,qhk->qk", weights[mine].double(), products)
    return op, scores


def assert_selection(result, scores, k, tolerance=1e-5):
    """Compared by score, because rounding may swap keys whose scores are nearly equal."""
    picked, indices = result
    best = torch.nn.functional.pad(scores, (0, k), value=-torch.inf).topk(k).values
    real = best > -torch.inf
    assert torch.equal(indices >= 0, real)
    assert (indices[~real] == -1).all() and (picked[~real] == -torch.inf).all()
    assert (indices.diff() > 0)[real[..., 1:]].all()
    right = scores.gather(-1, indices.long().clamp_min(0)).masked_fill(~real, -torch.inf)
    slack = tolerance * float(best[real].abs().max())
    torch.testing.assert_close(picked.double(), right, atol=slack, rtol=0)
    torch.testing.assert_close(right.sort(descending=True).values, best, atol=2 * slack, rtol=0)

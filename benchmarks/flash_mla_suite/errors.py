"""Measures a case's results against plain attention."""

import torch
from torch import Tensor

from .cases import VALUES, Bound, Case, Prefill
from .inputs import Problem, draw


def measure(
    case: Case, device: torch.device, kernels: str, precision: torch.dtype = torch.float64, room: int = 1 << 28
) -> Tensor:
    """For each of `case.bounds`, the worst error as a share of what is allowed, and 1 - cosine. It stays on the device.

    The reference works in `precision`, on pieces that take about `room` bytes.
    """
    problem = draw(case, device, precision)
    results = problem.call(kernels)
    items, queries, heads, width = problem.q.shape
    for name, result in results.items():
        expected = (
            ((items, queries, heads, VALUES), torch.bfloat16) if name == "out" else (problem.q.shape[:3], torch.float)
        )
        if (result.shape, result.dtype) != expected:
            raise ValueError(f"{name} is {result.dtype} {list(result.shape)}")
    keys, rows = problem.hidden.shape[2], queries * heads
    numbers = keys * (1.5 * width * getattr(case, "key_heads", 1) + rows) + 8 * rows * width
    step, sums = max(1, int(room / numbers / precision.itemsize)), []
    for first in range(problem.first_checked, items, step):
        piece = slice(first, first + step)
        right = _attend(problem, piece)
        if not isinstance(case, Prefill):
            right["out"] = right["out"].bfloat16().to(precision)
        sums += [_compare(results[name][piece], right[name], bound) for name, bound in case.bounds.items()]
    shares, errors, got, want = torch.stack(sums).view(-1, len(case.bounds), 4).unbind(2)
    size = (got.square() + want.square()).sum(0).clamp_min(torch.finfo(precision).tiny)
    return torch.stack([shares.amax(0), errors.square().sum(0) / size], 1).double()


def complaints(case: Case, measured: list[list[float]]) -> list[str]:
    return [
        f"{name} errs by {share:.3g} times its bound, and 1 - cosine is {cosine:.3g} of {bound.cosine:g} allowed"
        for (name, bound), (share, cosine) in zip(case.bounds.items(), measured, strict=True)
        if not (share < 1 and cosine <= bound.cosine)
    ]


def _attend(problem: Problem, items: slice) -> dict[str, Tensor]:
    keys = problem.keys(items)
    q = problem.q[items].to(keys.dtype).unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
    logits = (q.flatten(2, 3) @ keys.mT).unflatten(2, q.shape[2:4]).mul_(problem.scale)
    largest = logits.masked_fill_(problem.hidden[items, None, :, None], -torch.inf).amax(-1)
    weights = logits.sub_(largest.nan_to_num(neginf=0)[..., None]).exp_()
    out = (weights.flatten(2, 3) @ keys[..., :VALUES]).unflatten(2, q.shape[2:4])
    out, largest, total = (each.transpose(1, 2).flatten(2, 3) for each in (out, largest, weights.sum(-1)))
    lse, is_empty = largest + total.log(), total == 0
    if problem.sinks is not None:
        total = total + (problem.sinks - largest).exp()
    out = out / total.masked_fill(is_empty, 1)[..., None]
    return {"out": out, "largest": largest, "lse": lse.masked_fill_(is_empty, torch.inf)}


def _compare(got: Tensor, want: Tensor, bound: Bound) -> Tensor:
    """An infinity must be matched exactly. A miss, and any NaN, makes the first number infinite or NaN."""
    error = (got - want).abs_().masked_fill_(got == want, 0)
    got, want = got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0)
    norms = [torch.linalg.vector_norm(each, dtype=want.dtype) for each in (error, got, want)]
    allowed = want.abs_().add_(1e-6).mul_(bound.relative).clamp_min_(bound.absolute)
    return torch.stack([error.div_(allowed).amax(), *norms])

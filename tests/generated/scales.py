"""Scales and constants that exact arithmetic could move or cancel, and that floats and integers cannot."""

import torch

from tests.generated.program import within


def restored(p, name, tensor, after=False):
    """Undoes the magnitude of the input `name`, either before the product that takes it or `after`."""
    if p.magnified != name or after != (p.restored == "after the product"):
        return tensor
    if p.restored == "multiply":
        return tensor * (1 / p.magnitude)
    if p.restored == "tensor":
        return tensor / torch.full((1,), p.magnitude, dtype=p.dtype)
    return tensor / 64 / (p.magnitude / 64) if p.restored == "halves" else tensor / p.magnitude


def constant(p):
    """A tensor whose value is not the number in the source."""
    number, dtype = p.constant[0], getattr(torch, p.constant[1])
    fitting = number if dtype == torch.bool else within(number, dtype)
    if p.constant_form == "full":
        return torch.full((), fitting, dtype=dtype)
    if p.constant_form == "tensor":
        return torch.tensor(fitting, dtype=dtype)
    if p.constant_form == "fill_":
        return torch.zeros((), dtype=dtype).fill_(fitting)
    # A float that an integer type cannot hold has no defined cast, whereas an integer wraps round.
    number = int(number) if abs(number) > 100 and not dtype.is_floating_point else number
    return (torch.ones((), dtype=torch.int64) * number if p.constant_form == "product" else torch.full((), number)).to(
        dtype
    )


def times_constant(p, use, tensor):
    # Scores so large would leave eager's own result to chance.
    return tensor * constant(p) if p.constant and p.constant_use == use and abs(p.constant[0]) < 1000 else tensor


def cancelled(p, t, scores):
    large = 2048.0 if p.dtype.itemsize == 2 else 1e8
    if p.cancelling == "scores":
        return scores + large / 1024 - large / 1024
    if p.cancelling == "shift":
        return scores - large / 1024
    if p.cancelling in ("bias", "scaled bias"):
        level = t["keep"][:, None, :, : scores.shape[-1]] * large
        difference = level - level.clone() if p.cancelling == "bias" else (level - (level + 0)) * 3
        return scores + t["key_bias"][:, None, :, : scores.shape[-1]] + difference
    return scores

"""Copies, reads and writes that can be put after any call of any program.

Each takes a `Scene` and the call's result, and returns the tensor with which the program goes on.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

_LIBRARY = torch.library.Library("generated", "FRAGMENT")
for _name, _argument in ("declared", "Tensor(a!)"), ("undeclared", "Tensor"):
    _LIBRARY.define(f"{_name}({_argument} x) -> Tensor")
    _LIBRARY.impl(_name, lambda x: x.add_(1).new_zeros(()), "CompositeExplicitAutograd")
    torch.library.register_fake(f"generated::{_name}", lambda x: x.new_zeros(()), lib=_LIBRARY)


@dataclass
class Scene:
    rng: random.Random
    inputs: list[torch.Tensor]
    made: list[torch.Tensor]  # oldest first
    repeatable: list[Callable[[], torch.Tensor]]  # the calls so far that write nothing
    alias: torch.Tensor | None
    also_returned: list[torch.Tensor]

    def any_tensor(self, fits=lambda tensor: True):
        pool = self.rng.choice([self.inputs, self.made, self.made[-4:]])
        candidates = [tensor for tensor in pool if tensor.numel() and fits(tensor)]
        return self.rng.choice(candidates or [torch.ones(2, 2)])


def _is_writable(tensor):
    overlaps = any(size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return not overlaps and not tensor.requires_grad


def _holds_floats(tensor):
    return _is_writable(tensor) and tensor.is_floating_point() and tensor.ndim > 0


def _write(rng, tensor):
    if tensor.dtype == torch.bool:
        tensor.logical_not_() if rng.random() < 0.5 else tensor.fill_(True)
    elif not tensor.is_floating_point() or not tensor.ndim:
        # Indices stay distinct, since the order of two writes to one row is not defined.
        tensor.add_(1) if rng.random() < 0.5 else tensor.sub_(1)
    else:
        rng.choice(_FLOAT_WRITES)(tensor)


_FLOAT_WRITES = (
    lambda x: x.mul_(1.5),
    lambda x: x.zero_(),
    lambda x: x[..., :1].add_(1),
    lambda x: x[0].fill_(0.5),
    lambda x: x.copy_(x.flip(-1)),
    lambda x: x.detach().mul_(1.5),
    lambda x: x.data.mul_(1.5),
    lambda x: x.unbind(0)[-1].mul_(2),
    lambda x: x.index_fill_(-1, torch.arange(1), 1),
    lambda x: F.relu(x, inplace=True),
    lambda x: torch.mul(x, 1.5, out=x),
    lambda x: torch._foreach_mul_([x], 1.5),
    lambda x: torch.ops.generated.declared.default(x),
)


def _write_undeclared(rng, tensor):
    row = tensor[(0,) * (tensor.ndim - 1)]
    samples, variance = row.new_ones(2, len(row), 2) * 3, torch.ones_like(row)
    rng.choice([
        lambda: F.batch_norm(samples, row, variance, training=True, momentum=0.5),
        lambda: F.instance_norm(samples, row, variance, momentum=0.5),
        lambda: torch.native_batch_norm(samples, None, None, row, variance, True, 0.5, 1e-5),
        lambda: torch.ops.generated.undeclared.default(tensor),
    ])()  # fmt: skip


def _reshape_in_place(rng, tensor):
    ways = [lambda: tensor.unsqueeze_(0), lambda: tensor.as_strided_(tensor.shape, [0] * tensor.ndim)]
    if tensor.ndim > 1:
        pairs = [(a, b) for a in range(tensor.ndim) for b in range(a)]
        square = [(a, b) for a, b in pairs if tensor.shape[a] == tensor.shape[b] > 1]
        ways += [lambda: tensor.transpose_(*rng.choice(square or pairs))] * 4
    rng.choice(ways)()


def _read(scene, tensor):
    ways = [tensor.clone, lambda: tensor * 1, lambda: tensor.flip(-1) if tensor.ndim else tensor + 0, lambda: tensor]
    scene.also_returned.append(scene.rng.choice(ways)())


def copied(scene, result):
    ways = [
        result.clone,
        result.contiguous,
        lambda: result.to(result.dtype, copy=True),
        lambda: torch.zeros_like(result).copy_(result),
        lambda: torch.stack([result])[0],
    ]
    return scene.rng.choice(ways)()


def original_overwritten(scene, result):
    copy = copied(scene, result)
    if _is_writable(result):
        _write(scene.rng, result)
    return copy


def copy_overwritten(scene, result):
    copy = copied(scene, result)
    if _is_writable(copy):
        _write(scene.rng, copy)
    _read(scene, copy)
    return scene.rng.choice([result, copy])


def view_restored_in_place(scene, result):
    if result.ndim < 2 or scene.rng.random() < 0.3:
        view = result.unsqueeze(0)
        view.squeeze_(0)
    else:
        dims = scene.rng.sample(range(result.ndim), 2)
        view = result.transpose(*dims)
        view.transpose_(*dims)
    return view


def reshaped_in_place(scene, result):
    # Dynamo ends its graph where an input is reshaped.
    tensor = scene.any_tensor(lambda tensor: not any(tensor is given for given in scene.inputs))
    _reshape_in_place(scene.rng, tensor)
    _read(scene, tensor)
    return result


def written(scene, result):
    _write(scene.rng, scene.any_tensor(_is_writable))
    return result


def written_undeclared(scene, result):
    _write_undeclared(scene.rng, scene.any_tensor(_holds_floats))
    return result


def read(scene, result):
    _read(scene, scene.any_tensor())
    return result


def read_around_a_write(scene, result):
    tensor = scene.any_tensor(_holds_floats)
    before = tensor * 2
    scene.rng.choice([_write, _write_undeclared])(scene.rng, tensor)
    scene.also_returned.append(before - tensor * 2)
    return result


def repeated(scene, result):
    """An earlier call is made again, and one of the two equal results is changed."""
    twin = scene.rng.choice(scene.repeatable[-scene.rng.choice([1, 1, 100]) :] or [result.clone])()
    if scene.rng.random() < 0.5 and not any(twin is given for given in scene.inputs):
        _reshape_in_place(scene.rng, twin)
    elif _is_writable(twin):
        _write(scene.rng, twin)
    _read(scene, twin)
    return result


def random_numbers(scene, result):
    """The first draw is unused, but changes the others."""
    torch.rand(3)
    scene.also_returned.append(torch.rand(3) - torch.rand(3))
    return result


def alias_read(scene, result):
    _read(scene, scene.any_tensor() if scene.alias is None else scene.alias)
    return result


def alias_written(scene, result):
    _write(scene.rng, scene.any_tensor(_is_writable) if scene.alias is None else scene.alias)
    return result


ON_ALIASES = ("alias_read", "alias_written")
EFFECTS = {
    effect.__name__: effect
    for effect in (
        copied, original_overwritten, copy_overwritten, view_restored_in_place, reshaped_in_place, written,
        written_undeclared, read, read_around_a_write, repeated, random_numbers, alias_read, alias_written,
    )
}  # fmt: skip

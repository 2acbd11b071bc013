"""Compares one call of a compiled program with eager's, row by row.

A row may differ from eager's by `FACTOR` times eager's own error in that row against float64. One measure of that error
can be small by luck, so before a row fails, it is measured again on inputs that differ in their last bits.
"""

import math
from dataclasses import dataclass

import torch

from tests.generated.inputs import MASKS, arguments
from tests.generated.recording import input_names
from tests.generated.variants import Variant

FACTOR, SAMPLES = 4, 64


class Mismatch(AssertionError):
    def __init__(self, symptom, detail):
        super().__init__(f"{symptom}: {detail}")
        self.symptom = symptom


@dataclass
class Outcome:
    tensors: dict[str, torch.Tensor]  # the results, the arguments afterwards, and the gradient
    error: Exception | None = None


def compare(program, module, compiled, tensors):
    """Raises a `Mismatch`, or returns whether eager raised."""
    names = input_names(module)

    def observed(function, values=tensors):
        return _observe(program, names, function, values)

    def variant(values, wide, generator=None):
        # A bias keeps the model's rounding, as it does in the rewritten graph. That rounding is no error of eager's.
        widens = {name for name, t in values.items() if wide and t.is_floating_point() and name != "slopes"}
        values = {name: t.double() if name in widens else t for name, t in values.items()}
        run = Variant(program, module, wide, generator).run
        return observed(lambda given: run(*(given[name] for name in names)), values)

    eager, ours = observed(lambda given: module.forward(*(given[name] for name in names))), observed(compiled)
    if eager.error:
        if not ours.error:
            raise Mismatch("lost error", f"eager raises {eager.error!r}")
        return True
    if ours.error:
        raise Mismatch("new error", repr(ours.error)) from ours.error
    _compare_structure(ours.tensors, eager.tensors)

    distances = {name: _distance(ours.tensors[name], wanted) for name, wanted in eager.tensors.items()}
    distances = {name: distance for name, distance in distances.items() if distance.any()}
    generator, allowed = torch.Generator().manual_seed(0), {name: torch.zeros_like(d) for name, d in distances.items()}
    for sample in range(SAMPLES):
        if not distances:
            return False
        values = _jittered(program, tensors, sample, generator) if sample > 1 else tensors
        narrow = variant(values, False, generator if sample > 1 else None) if sample else eager
        wide = variant(values, True, generator if sample > 1 else None)
        if narrow.error or wide.error:
            # Another tie may lead to an index that the program rejects. Such a run allows nothing.
            continue
        for name in list(distances):
            allowed[name] = torch.maximum(allowed[name], _tolerance(program, narrow.tensors[name], wide.tensors[name]))
            if (distances[name] <= allowed[name]).all():
                del distances[name]
    for name, distance in distances.items():
        row = int((distance - allowed[name]).nan_to_num(0).argmax())
        got, wanted = (_rows(outcome.tensors[name])[row][:6].tolist() for outcome in (ours, eager))
        raise Mismatch(
            f"wrong {name.split()[0]}",
            f"{name}, row {row}, is off by {distance[row]:.3g} where {allowed[name][row]:.3g} is allowed; "
            f"it starts {[float(f'{x:.4g}') for x in got]}, and eager's {[float(f'{x:.4g}') for x in wanted]}",
        )
    return False


def _observe(program, names, function, values):
    given = arguments(program, values)
    torch.default_generator.manual_seed(0)
    with torch.set_grad_enabled(program.learned is not None):
        try:
            results = function(given)
        except Exception as error:
            return Outcome({}, error)
        seen = {f"result {place}": result for place, result in enumerate(results)}
        seen |= {f"argument {name}": given[name] for name in names}
        if program.learned in names:
            seen[f"gradient of {program.learned}"] = _gradient(seen.values(), given[program.learned])
    return Outcome({name: tensor.detach() for name, tensor in seen.items()})


def _gradient(tensors, learned):
    loss = sum(tensor.double().sin().sum() for tensor in tensors if tensor.requires_grad)
    try:
        return torch.autograd.grad(loss, learned)[0]
    except RuntimeError:
        # Autograd refuses a program that overwrites what it has saved.
        return torch.full_like(learned, math.nan)


def _compare_structure(ours, eagers):
    def described(tensors):
        first_on = {}
        return {
            name: (t.dtype, tuple(t.shape), t.numel() and first_on.setdefault(t.untyped_storage().data_ptr(), name))
            for name, t in tensors.items()
        }

    got, wanted = described(ours), described(eagers)
    for name in wanted.keys() | got.keys():
        if got.get(name) != wanted.get(name):
            raise Mismatch("wrong type, shape or memory", f"{name} is {got.get(name)}, and eager's {wanted.get(name)}")


def _rows(tensor):
    """Each integer is a row of its own."""
    width = tensor.shape[-1] if tensor.is_floating_point() and tensor.ndim and tensor.numel() else 1
    return tensor.reshape(-1, width).double()


def _distance(first, second):
    """By row. It is infinite where only one has a NaN."""
    first, second = _rows(first), _rows(second)
    same = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).amax(-1)


def _tolerance(program, narrow, wide):
    error = _distance(narrow, wide)
    if narrow.is_floating_point():
        if program.dtype == torch.float64:
            # There is no wider type to measure against, so it gets float32's last bit.
            error += torch.finfo(torch.float32).eps * (1 + _rows(wide).nan_to_num(0, 0, 0).abs().amax(-1))
        # Denormals have no relative precision to speak of.
        error = (error + torch.finfo(torch.float32).tiny).masked_fill(_rows(wide).isnan().any(-1), math.inf)
    return FACTOR * error


def _jittered(program, tensors, sample, generator):
    """Every other sample moves further, to change the rounding of scores that a large penalty is added to."""
    step = max(2 * torch.finfo(program.dtype).eps, 1e-3 * (sample % 2))

    def moved(tensor):
        return (tensor * (1 + step * torch.randn(tensor.shape, generator=generator, dtype=torch.float64))).to(
            tensor.dtype
        )

    return {name: moved(t) if t.is_floating_point() and name not in MASKS else t for name, t in tensors.items()}

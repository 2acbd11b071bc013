"""Finds the packed weights in a checkpoint from its files' headers, and checks that each has the scales it needs."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch

from ...ir.formats import FP8
from ...ir.weights import EXPONENT_DTYPES, SCALE_DTYPES
from .errors import ModelError, failing_as
from .schemes import Recipe

_DTYPES = {
    "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64, "F8_E4M3": FP8,
    "F8_E8M0": torch.float8_e8m0fnu, "U8": torch.uint8, "I8": torch.int8, "I32": torch.int32,
}  # fmt: skip
_CODES = {"F8_E4M3": "e4m3", "I32": "int4", "U8": "e2m1", "I8": "e2m1"}
# What publishers put after a weight's name for its scales, and for the factor of the whole matrix.
_SCALES, _FACTORS, _DIVISOR = ("_scale_inv", "_scale"), ("_scale_2", "_global_scale"), "_global_scale"
# Or in place of "weight", for its scales.
_OTHER_SCALES = ("scale", "qscale_weight")
# These say nothing about a symmetric weight's values.
_HARMLESS = (
    "bias",
    "weight_shape",
    "weight_zero_point",
    "input_",
    "output_",
    "activation_scale",
    "qscale_act",
    "k_scale",
    "v_scale",
)


class Stored(NamedTuple):
    name: str
    kind: str  # safetensors' name for its type
    shape: tuple[int, ...]
    file: str

    @property
    def dtype(self) -> torch.dtype | None:
        return _DTYPES.get(self.kind)

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"


class StoredWeight(NamedTuple):
    codes: Stored
    scales: Stored
    factor: Stored | None
    spare: list[str]  # tensors beside it that nothing needs
    recipe: Recipe

    @property
    def divides(self) -> bool:
        """Whether the file holds the reciprocal of the factor."""
        return self.factor is not None and self.factor.name.endswith(_DIVISOR)


def weight_name(name: str) -> str:
    """What the model calls a tensor, whether or not it is packed."""
    return name.removesuffix("_packed")


def is_scale(name: str) -> bool:
    return name.endswith(tuple(f"weight{suffix}" for suffix in _SCALES))


def read_headers(paths: Iterable[str | Path]) -> dict[str, Stored]:
    tensors = {}
    for path in map(Path, paths):
        with (
            failing_as(f"{path} is cut short, damaged or not a safetensors file"),
            safetensors.safe_open(path, "pt") as file,
        ):
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                part = file.get_slice(name)
                tensors[name] = Stored(name, part.get_dtype(), tuple(part.get_shape()), path.name)
    return tensors


class Checkpoint:
    def __init__(self, paths: Iterable[str | Path], recipes: list[Recipe]) -> None:
        self.tensors, self._recipes = read_headers(paths), recipes
        self._modules: dict[str, list[str]] = defaultdict(list)
        for name in self.tensors:
            self._modules[name.rpartition(".")[0]].append(name)

    def weight(self, codes: Stored, shape: tuple[int, ...]) -> StoredWeight | None:
        """`codes` with its scales, for matrices of floats of that shape. None if it is not packed."""
        name = weight_name(codes.name)
        module, _, leaf = name.rpartition(".")
        others = [f"{module}.{other}" for other in _OTHER_SCALES if leaf == "weight"]
        scales, factor = self._first(*(name + s for s in _SCALES)), self._first(*(name + s for s in _FACTORS))
        if codes.kind.startswith(("F16", "BF16", "F32", "F64")):
            if scales is not None:
                raise ModelError(f"{codes} holds {codes.kind} values, so it cannot have the scales {scales.name}")
            return None
        recipes = [recipe for recipe in self._recipes if recipe.format.code == _CODES.get(codes.kind)]
        if not recipes:
            raise ModelError(f"{codes} holds {codes.kind} values, for which the quantization_config has no format")
        if (scales := scales or self._first(*others)) is None:
            raise ModelError(f"{codes} has no scales: the checkpoint lacks {name}{_SCALES[0]} and {name}{_SCALES[1]}")
        recipe = _recipe_for(codes, scales, shape, recipes)
        if recipe.has_factor != (factor is not None):
            wanted = f"the checkpoint lacks {name}{_FACTORS[0]} and {name}{_FACTORS[1]}"
            raise ModelError(
                f"{factor} has no place in {recipe.format}" if factor else f"{codes} has no factor: {wanted}"
            )
        if factor is not None and not (factor.dtype in SCALE_DTYPES[:3] and _is_shaped(factor, (*shape[:-2], 1, 1))):
            raise ModelError(f"{factor} is {factor.kind} {list(factor.shape)}; expected one float for each matrix")
        used = {codes.name, scales.name, factor and factor.name}
        beside = [other for other in self._modules[module] if other not in used and leaf == "weight"]
        for other in beside:
            if not other.rpartition(".")[2].startswith(_HARMLESS):
                raise ModelError(
                    f"{self.tensors[other]} may change what {codes.name} means, in a way unknown to latentc"
                )
        return StoredWeight(codes, scales, factor, [other for other in beside if not other.endswith(".bias")], recipe)

    def _first(self, *names: str) -> Stored | None:
        return next((self.tensors[name] for name in names if name in self.tensors), None)


def _recipe_for(codes: Stored, scales: Stored, shape: tuple[int, ...], recipes: list[Recipe]) -> Recipe:
    *matrices, rows, columns = shape
    assert codes.dtype is not None
    words = columns / recipes[0].format.columns_in(codes.dtype)
    if codes.shape != (*matrices, rows, words):
        raise ModelError(
            f"{codes} has shape {list(codes.shape)}; the config makes it {[*matrices, rows, f'{words:g}']}".replace(
                "'", ""
            )
        )
    expected = [[*matrices, *recipe.format.blocks(rows, columns)] for recipe in recipes]
    recipe = next((r for r, blocks in zip(recipes, expected, strict=True) if _is_shaped(scales, tuple(blocks))), None)
    if recipe is None:
        raise ModelError(f"{scales} has shape {list(scales.shape)}; expected {' or '.join(map(str, expected))}")
    # Bytes could be exponents or e4m3 codes, and NVFP4's are not exponents.
    if scales.dtype not in SCALE_DTYPES or (recipe.has_factor and scales.dtype in EXPONENT_DTYPES):
        raise ModelError(f"{scales} holds {scales.kind} values, which are no scales of {recipe.format}")
    return recipe


def _is_shaped(tensor: Stored, shape: tuple[int, ...]) -> bool:
    """Files may leave out last axes of size 1."""
    return (*tensor.shape, *[1] * (len(shape) - len(tensor.shape))) == shape

"""Puts packed modules into a model that has no weights yet."""

import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...ir.formats import FP8
from .gates import activation_of
from .modules import DOWN, GATE_UP, PackedExperts, PackedLinear, Packing
from .schemes import Recipe

# What transformers' experts may have besides two matrices, none of which the `moe` op has.
_EXTRAS = ("has_bias", "is_transposed", "has_post_expert_norm")


def install(model: Any, packings: dict[str, Packing]) -> dict[str, Packing]:
    """`packings` goes by the names of parameters. Returns those that no packed module can stand in for."""
    by_module: dict[str, dict[str, Packing]] = defaultdict(dict)
    for name, packing in packings.items():
        path, _, leaf = name.rpartition(".")
        by_module[path][leaf] = packing
    left: dict[str, Packing] = {}
    for path, own in by_module.items():
        if (packed := _stand_in(model, path, own)) is not None:
            model.set_submodule(path, packed)
        else:
            left |= {f"{path}.{leaf}": packing for leaf, packing in own.items()}
    return left


def _stand_in(model: Any, path: str, packings: dict[str, Packing]) -> nn.Module | None:
    module = model.get_submodule(path)
    if any(_is_needed_as_floats(model, path, leaf) for leaf in packings):
        return None
    if type(module) is nn.Linear:
        return PackedLinear(module, packings["weight"])
    names = {name for name, _ in module.named_parameters()}
    if not names == packings.keys() == {GATE_UP, DOWN} or not hasattr(module, "_apply_gate"):
        return None
    gate_up, width = packings[GATE_UP], module.get_parameter(DOWN).shape[-1]
    block = gate_up.format.block_rows
    halves_share_no_block = gate_up.parts == 2 or block is None or width % block == 0 or 2 * width <= block
    if any(getattr(module, extra, False) for extra in _EXTRAS) or gate_up.format != packings[DOWN].format:
        return None
    activation = activation_of(module, width) if halves_share_no_block else None
    return activation and PackedExperts(module, packings, *activation)


def _is_needed_as_floats(model: Any, path: str, leaf: str) -> bool:
    """Whether the parameter is tied to another, is kept in fp32, or is read by the module around its own."""
    name, (parent, _, child) = f"{path}.{leaf}", path.rpartition(".")
    tied = model.all_tied_weights_keys
    return (
        name in (*tied, *tied.values())
        or is_kept_in_fp32(model, name)
        or f"self.{child}.{leaf}" in _source_of(model.get_submodule(parent).__class__)
    )


def is_kept_in_fp32(model: Any, name: str) -> bool:
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in model._get_dtype_plan(model.config.dtype))


@functools.cache
def _source_of(kind: type) -> str:
    return inspect.getsource(kind)


def expected_packings(model: Any, recipes: list[Recipe]) -> Iterator[tuple[str, Packing]]:
    """What a checkpoint holds if it keeps to its config."""
    for path, module in model.named_modules():
        # Configs name an expert's matrices as the files do, one by one.
        stored = {"weight": (path, 1)} if isinstance(module, nn.Linear) else {}
        if isinstance(getattr(module, GATE_UP, None), nn.Parameter):
            stored = {GATE_UP: (f"{path}.0.gate_proj", 2), DOWN: (f"{path}.0.down_proj", 1)}
        for leaf, (name, parts) in stored.items():
            if (recipe := next((recipe for recipe in recipes if recipe.covers(name)), None)) is not None:
                dtypes = FP8 if recipe.format.code == "e4m3" else torch.uint8, recipe.scale_dtype
                yield f"{path}.{leaf}", Packing(recipe.format, recipe.products, *dtypes, recipe.has_factor, parts)

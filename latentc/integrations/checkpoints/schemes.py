"""Turns each publisher's `quantization_config` into the weight formats that it promises."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...ir.formats import FP8
from ...ir.weights import WeightFormat
from .errors import ModelError, failing_as

_KNOWN = "block, channel or tensor FP8, symmetric INT4 in groups, MXFP4 and NVFP4"


@dataclass(frozen=True)
class Recipe:
    """One way in which a checkpoint stores weights."""

    format: WeightFormat
    # The files have the last word on these two. They serve where there is only a config.
    covers: Callable[[str], bool]
    scale_dtype: torch.dtype = torch.float32
    products: str = "wide"  # "auto" if the publisher quantises activations too

    @property
    def has_factor(self) -> bool:
        return self.format == WeightFormat.parse("nvfp4")


def recipes_of(quantisation: Any, where: Any) -> list[Recipe]:
    if not isinstance(quantisation, dict):
        raise ModelError(f"the quantization_config of {where} is a {type(quantisation).__name__}, not a JSON object")
    method = quantisation.get("quant_method")
    if not isinstance(method, str) or method not in _READERS:
        raise ModelError(f"{where} is quantised by {method!r}, which latentc cannot load; it reads {_KNOWN}")
    try:
        with failing_as(f"the quantization_config of {where} is not a valid one for {method}"):
            return _READERS[method](quantisation)
    except _Unsupported as what:
        raise ModelError(f"{where} has {what}, which latentc cannot load; it reads {_KNOWN}") from None


class _Unsupported(ModelError):
    pass


def _block(code: str, rows: Any, columns: Any) -> WeightFormat:
    return WeightFormat.parse(f"{code}:{rows}x{columns}")


def _named_by(patterns: Any) -> Callable[[str], bool]:
    """A pattern is a regular expression after "re:", and otherwise a module's name, the end of it, or a glob."""
    expressions = [
        re.compile(pattern[3:] if pattern.startswith("re:") else r"(.*\.)?" + fnmatch.translate(pattern))
        for given in patterns or ()
        for pattern in ([given] if given.startswith("re:") else [given, f"{given}.*"])
    ]
    return lambda name: any(expression.match(name) for expression in expressions)


def _all_but(patterns: Any) -> Callable[[str], bool]:
    left_out = _named_by(patterns)
    return lambda name: not left_out(name)


def _fp8(given: dict[str, Any]) -> list[Recipe]:
    if given.get("fmt", "e4m3") != "e4m3":
        raise _Unsupported(f"FP8 weights in {given['fmt']}")
    stored = _block("e4m3", *given.get("weight_block_size", (128, 128)) or "**")
    covers = _all_but(["lm_head", *(given.get("modules_to_not_convert") or given.get("ignored_layers") or ())])
    # DeepSeek-V4 says beside its quantization_config that its experts take 4 bits; their codes' type tells too.
    four_bit = given.get("expert_dtype") == "fp4"
    experts = Recipe(WeightFormat.parse("mxfp4"), lambda name: four_bit and ".experts." in name, torch.uint8)
    return [experts, Recipe(stored, covers, products="auto")]


def _compressed_tensors(given: dict[str, Any]) -> list[Recipe]:
    if (given.get("transform_config") or {}).get("config_groups"):
        raise _Unsupported("weights that were rotated before they were quantised")
    if (given.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _Unsupported("weights in a sparse layout")
    groups = [group for group in given["config_groups"].values() if group.get("weights")]
    return [_config_group(group, _all_but(given.get("ignore"))) for group in groups]


def _config_group(group: dict[str, Any], wanted: Callable[[str], bool]) -> Recipe:
    weights, targets = group["weights"], group.get("targets") or ["Linear"]
    kind = weights.get("type", "int"), weights.get("num_bits", 8)
    code = {("float", 8): "e4m3", ("int", 4): "int4", ("float", 4): "e2m1"}.get(kind)
    if code is None or not weights.get("symmetric", True):
        raise _Unsupported(f"{'' if weights.get('symmetric', True) else 'asymmetric '}{kind[1]}-bit {kind[0]} weights")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise _Unsupported("groups whose columns are reordered")
    strategy, size = weights.get("strategy"), weights.get("group_size")
    if strategy == "block":
        block = weights["block_structure"]
    else:
        block = (1, size) if size and size > 0 else (1, "*") if strategy == "channel" or size else "**"
    stored, targeted = _block(code, *block), _named_by(targets)
    scale_dtype = {"nvfp4": FP8, "mxfp4": torch.uint8}
    return Recipe(
        stored,
        lambda name: wanted(name) and ("Linear" in targets or targeted(name)),
        next((dtype for name, dtype in scale_dtype.items() if stored == WeightFormat.parse(name)), torch.bfloat16),
        "auto" if code == "e4m3" and group.get("input_activations") else "wide",
    )


def _model_optimizer(given: dict[str, Any]) -> list[Recipe]:
    settings = given.get("quantization", given)
    algorithm, covers = settings["quant_algo"], _all_but(settings.get("exclude_modules") or settings.get("ignore"))
    if algorithm == "NVFP4":
        return [Recipe(WeightFormat.parse("nvfp4"), covers, FP8)]
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return [Recipe(_block("e4m3", "*" if algorithm == "FP8" else 1, "*"), covers, products="auto")]
    raise _Unsupported(f"weights in {algorithm}")


_READERS = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "modelopt": _model_optimizer}

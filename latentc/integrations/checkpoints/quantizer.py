"""The hooks through which transformers' loader keeps a checkpoint's weights packed."""

import re
import warnings
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .conversions import SPARE, Routes
from .errors import ModelError
from .files import Checkpoint
from .modules import LEVELS, PackedModule, Packing
from .packing import install, is_kept_in_fp32
from .schemes import recipes_of
from .shards import cut_scales

METHOD = "latentc"
# Weights that are unpacked at load get a warning from this size on, in bytes.
_WORTH_A_WARNING = 1 << 28


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, published: dict[str, Any], key_mapping: dict[str, str] | None = None, **_: Any) -> None:
        self.quant_method, self.published, self.key_mapping = METHOD, published, key_mapping


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    is_compileable = True
    is_trainable = False

    def __init__(self, quantization_config: PackedConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        # Releases without this hook would leave every renamed tensor of a quantised checkpoint in the file's type.
        self.pre_quantized = hasattr(HfQuantizer, "get_new_dtype")

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        recipes = recipes_of(self.quantization_config.published, model.config.name_or_path)
        conversions = get_model_conversion_mapping(model, self.quantization_config.key_mapping)
        self._routes = Routes(model, Checkpoint(checkpoint_files, recipes), conversions)
        self._unpacked: dict[str, tuple[Packing, torch.dtype]] = {}
        for name, packing in install(model, self._routes.packings).items():
            path, leaf = name.rsplit(".", 1)
            kept = is_kept_in_fp32(model, name)
            self._unpacked[name] = packing, torch.float32 if kept else model.get_parameter(name).dtype
            packing.allocate(model.get_submodule(path), leaf)
        _extend_plans(model)
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), SPARE}

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return self._routes.added_to(weight_conversions)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for path, module in model.named_modules():
            if isinstance(module, PackedModule):
                module.packings = {name: cut_scales(module, path, name, own) for name, own in module.packings.items()}
        sizes = {name: _unpack(model, name, *how) for name, how in self._unpacked.items()}
        if sum(sizes.values()) >= _WORTH_A_WARNING:
            warnings.warn(
                f"latentc has no kernel that takes {max(sizes, key=sizes.__getitem__)} packed, so it and "
                f"{len(sizes) - 1} other weights were dequantised, to {sum(sizes.values()) / 1e9:.1f} GB",
                stacklevel=1,
            )
        model.tie_weights()
        model.requires_grad_(False)


def _extend_plans(model: Any) -> None:
    """Where a plan names a parameter, its scales are cut like it. A style for a whole module covers them anyway."""
    parameters = {re.sub(r"\.\d+\.", ".*.", name) for name, _ in model.named_parameters()}
    for plan in filter(None, (model._tp_plan, model._ep_plan)):
        plan |= {name + LEVELS[0]: style for name, style in plan.items() if name + LEVELS[0] in parameters}


def _unpack(model: Any, name: str, packing: Packing, dtype: torch.dtype) -> int:
    """Gives a stock module the values of its parameter, and returns their bytes."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    codes, packing = getattr(module, leaf), cut_scales(module, path, leaf, packing)
    if codes.is_meta:
        raise ModelError(f"{name} has to be dequantised, so the device_map cannot offload it")
    local = nn.Module()
    # The loader may have cast them to fp32, which holds them exactly.
    for key, stored in ((leaf, packing.code_dtype), (leaf + LEVELS[0], packing.scale_dtype), (leaf + LEVELS[1], None)):
        if (tensor := getattr(module, key, None)) is not None:
            local.register_buffer(key, (tensor.to_local() if isinstance(tensor, DTensor) else tensor.data).to(stored))
            delattr(module, key)
    values = torch.cat([weight.values(dtype) for weight in packing.weights(local, leaf, packing.parts)], -2)
    if isinstance(codes, DTensor):
        values = DTensor.from_local(values, codes.device_mesh, codes.placements, run_check=False)
    setattr(module, leaf, nn.Parameter(values))
    return values.nbytes

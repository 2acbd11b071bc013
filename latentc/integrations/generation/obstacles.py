"""Why a model, or one call of it, cannot take the fast path. Each reason ends a warning."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.generation import GenerationMode

from ...driver.backend import DeclinedWarning
from ...ir.torch_internals import has_global_forward_hooks
from ...runtime.layout import Layout

PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids")
STATIC_CACHE_REMEDY = 'pass cache_implementation="static" to have its steps compiled'
CUSTOM_LOOP = "it runs a custom loop, which might look into the cache"
_KNOWN_MODES = (
    GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE,
    GenerationMode.ASSISTED_GENERATION,
)  # fmt: skip


def warn(reason: str) -> None:
    warnings.warn(f"latentc.optimize leaves this call of generate as it was: {reason}", DeclinedWarning, stacklevel=2)


def in_loop(config: Any, mode: GenerationMode, is_custom: bool) -> str | None:
    if is_custom or mode not in _KNOWN_MODES:
        return CUSTOM_LOOP
    return "disable_compile is set" if config.disable_compile else None


def in_model(decoder: Any, unpaged: str | None) -> str | None:
    modules = dict(decoder.named_modules())
    devices = {each.device for module in modules.values() for each in module._parameters.values() if each is not None}
    if len(devices) > 1 or decoder.device.type == "meta":
        return f"its weights are on {' and '.join(sorted(map(str, devices)))}, and the paged cache is for one device"
    for name, module in modules.items():
        if module.training:
            return f"{name or 'it'} is in training mode; call eval() on the model"
        if name and _has_foreign_hook(module):
            return f"{name} has a hook, which a captured step would not call"
    if not any(name.startswith(("kv_lora_rank", "index")) and value for name, value in vars(decoder.config).items()):
        return f"its config has neither latent attention nor an indexer; {STATIC_CACHE_REMEDY}"
    if unpaged and not decoder._can_compile_fullgraph:
        return f"{unpaged}, and this release of transformers cannot compile it on a static cache"
    return None


def _has_foreign_hook(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)


def in_process() -> str | None:
    return "every module has a hook, which a captured step would not call" if has_global_forward_hooks() else None


def in_layers(unpaged: str | None) -> str | None:
    if unpaged:
        return (
            f"{unpaged}, so only greedy and sampled calls are compiled, on a static cache; "
            f"where such a call takes or returns a cache, {STATIC_CACHE_REMEDY}"
        )
    return None


def unpaged_part(decoder: Any) -> str | None:
    """Why the model needs a static cache."""
    # A config keeps whatever it is given, even what its model never reads.
    if not any(getattr(module, "kv_lora_rank", None) for module in decoder.modules()):
        return "its attention has no latent"
    try:
        layout = Layout.of(decoder.config, decoder.dtype, decoder.device, 0, {})
    except ValueError as error:
        return str(error)
    return "it has linear-attention or sliding-window layers" if layout.unpaged else None


def in_adapter(model: Any, unpaged: str | None) -> str | None:
    """A PEFT wrapper prepares the inputs while its `generate` runs."""
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", None)
    adds_tokens = getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False)
    if adds_tokens and unpaged:
        return "its layers need a static cache, which has no place for the tokens that its adapter adds"
    return None


def in_cache(cache: Any) -> str | None:
    if cache is None:
        return "it has no cache; leave use_cache on"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"it has {'an offloaded' if getattr(cache, 'offloading', False) else 'a'} {type(cache).__name__}"
    return "its cache has a sliding window" if any(cache.is_sliding) else None


def in_settings(settings: dict[str, Any], config: Any) -> str | None:
    for name in ("output_attentions", "output_router_logits"):
        if settings.get(name, getattr(config, name, False)):
            return f"{name} asks for values that the kernels never hold"
    if settings.get("is_causal", getattr(config, "is_causal", True)) is False:
        return "its attention is not causal"
    for name, value in settings.items():
        if not isinstance(value, (type(None), bool, int, float, str, list, tuple)):
            return f"the decoder is given {name}, which cannot be cut into pieces"
    return None


def in_mask(mask: Any, shape: tuple[int, int]) -> str | None:
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == shape):
        return f"its attention mask is not {list(shape)}, a flag for each token so far"
    return None


def in_prompt(mask: Any) -> str | None:
    if isinstance(mask, Tensor) and mask.ndim == 2 and not torch.all(mask[:, -1:]):
        return 'a prompt ends in padding; give the tokenizer padding_side="left"'
    return None


def rope_follows_length(config: Any) -> bool:
    """Such a model picks its frequencies on the host, by the longest position of each call."""
    parameters = getattr(config, "rope_parameters", None) or {}
    kinds = [each.get("rope_type") for each in (parameters, *parameters.values()) if isinstance(each, dict)]
    return any(kind in ("dynamic", "longrope") for kind in kinds)

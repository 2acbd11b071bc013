"""What vLLM asks of a backend before it builds a model."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend

from ...kernels.targets import OLDEST_ARCH
from ...lowering.hopper import TILE
from .attention import FLASH_MLA_ROWS, LatentcImpl
from .metadata import RequestsBuilder

_FLASH_MLA_ROW_BYTES = 656


class LayerRequestsBuilder(RequestsBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        for layer in layers:
            layer.impl.attach(layer)
        # A selection is read in the absorbed form, and only in that form does vLLM merge the ranks' results.
        self.expands = self._ranks == 1 and not any(layer.impl.is_sparse for layer in layers)


class LatentcBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", FLASH_MLA_ROWS]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[LatentcImpl]:
        return LatentcImpl

    @staticmethod
    def get_builder_cls() -> type[RequestsBuilder]:
        return LayerRequestsBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, _FLASH_MLA_ROW_BYTES if cache_dtype_str == FLASH_MLA_ROWS else head_size

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """Any size works, and one that holds whole tiles is the fastest."""
        return TILE

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.to_int() >= OLDEST_ARCH

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def validate_configuration(cls, **settings: Any) -> list[str]:
        """vLLM has one name for a plugin's backend, so this one is both dense and sparse."""
        return super().validate_configuration(**settings | {"use_sparse": cls.is_sparse()})

"""What the benchmarks add to vLLM's worker. The engine's process imports this, as its `worker_extension_cls`."""

import zlib
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


@register_model_loader("drawn")
class DrawnWeights(DummyModelLoader):
    """As transformers draws them. vLLM's own dummy weights are so small that all tokens take the same experts."""

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        for name, parameter in model.named_parameters():
            weight, draw = parameter.data, torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
            if weight.dtype == torch.float8_e4m3fn:
                for part in weight.chunk(32):
                    part.copy_(torch.empty_like(part, dtype=torch.bfloat16).normal_(generator=draw))
            elif "scale" in name:
                weight.fill_(2**-6)
            elif weight.ndim > 1:
                weight.normal_(std=0.02, generator=draw)
            else:
                weight.fill_("bias" not in name)


class Extension:
    def backends(self: Any) -> list[str]:
        return sorted({group.backend.get_name() for groups in self.model_runner.attn_groups for group in groups})

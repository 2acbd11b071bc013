"""The worker of `host.HostPlatform`."""

import importlib.util
from unittest import mock

import torch
from triton import JITFunction
from triton.runtime.interpreter import InterpretedFunction
from vllm.forward_context import get_forward_context
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.worker.cpu_worker import CPUWorker


def select_every_key(rows, prefix, *arguments, **_):
    """Stands in for vLLM's indexer, which needs DeepGEMM, where that would select every key."""
    if steps := get_forward_context().attn_metadata:
        selected, key_end = arguments[11], steps[prefix.replace("indexer.k_cache", "attn")].absorbed.key_end.flatten()
        keys = torch.randperm(selected.shape[1])
        selected[: len(key_end)] = keys.where(keys < key_end[:, None], -1)


class HostWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        # The indexer's queries stay in floats, so that transformers selects the same keys.
        deepseek_v2.per_token_group_quant_fp8 = lambda rows, *_, **__: (rows, rows.new_ones(len(rows), 1))
        # Each layer builds a prefill backend, which latentc never calls.
        MLAPrefillBackendEnum.get_class = lambda _: mock.Mock(**{"validate_configuration.return_value": []})
        InterpretedFunction.constexprs = property(lambda self: JITFunction(self.fn).constexprs)
        if importlib.util.find_spec("vllm.models.deepseek_v32"):
            # The model that a GPU gets, which calls the backend in its own way.
            from vllm.models import deepseek_v32
            from vllm.models.deepseek_v32.nvidia import model

            deepseek_v32.DeepseekV32ForCausalLM = model.DeepseekV32ForCausalLM
            deepseek_v32.attention.sparse_attn_indexer = select_every_key
        super().__init__(*args, **kwargs)

    def set_cache_scale(self, scale):
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            layer._k_scale_float = scale
            layer._k_scale.fill_(scale)

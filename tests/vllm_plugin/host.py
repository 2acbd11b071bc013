"""Runs vLLM's own engine on a CPU without its compiled kernels, and lets it choose backends as it does on a GPU.

The scheduler, the model runner, the caches and the models are vLLM's. Its Triton kernels are interpreted.
"""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, Platform


class HostPlatform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        settings = attn_selector_config._asdict() | {"device_capability": DeviceCapability(8, 0)}
        if reasons := selected_backend.get_class().validate_configuration(**settings):
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """vLLM's own would switch off chunked prefill and prefix caching."""
        vllm_config.parallel_config.worker_cls = "tests.vllm_plugin.host_worker.HostWorker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.model_config.disable_cascade_attn = True
        vllm_config.compilation_config.cudagraph_capture_sizes = []

    update_block_size_for_backend = classmethod(Platform.update_block_size_for_backend.__func__)

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def import_kernels(cls):
        """There are none for this CPU."""

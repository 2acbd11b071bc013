"""vLLM's entry point for the platform of these tests."""


def activate():
    return "tests.vllm_plugin.host.HostPlatform"

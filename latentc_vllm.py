"""vLLM's entry point. It lies outside the package, so that an engine which does not select latentc never imports it."""


def register() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "latentc.integrations.vllm.backend.LatentcBackend")

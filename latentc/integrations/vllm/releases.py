"""The releases of vLLM that are supported, and what differs between them."""

from importlib.metadata import version
from typing import NamedTuple

from packaging.version import Version


class Release(NamedTuple):
    # Whether its models reach their indexer through a module. Later ones call a function, and so keep vLLM's own.
    has_indexer_module: bool


RELEASES = {(0, 24): Release(True), (0, 35): Release(False), (0, 36): Release(False)}


def current_release() -> Release:
    installed = Version(version("vllm"))
    if (release := RELEASES.get((installed.major, installed.minor))) is None:
        supported = ", ".join(f"{major}.{minor}" for major, minor in RELEASES)
        # vLLM would report an ImportError without its message.
        raise RuntimeError(f"latentc's attention backend does not support vLLM {installed}; install one of {supported}")
    return release

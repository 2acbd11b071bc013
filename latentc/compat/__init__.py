"""Other libraries' interfaces, on latentc's ops."""

from . import flash_mla

__all__ = ["flash_mla"]

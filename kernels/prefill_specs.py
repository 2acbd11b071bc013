"""Specs of the expanded form: keys and values for each head, and the attention over them."""

from dataclasses import dataclass

from .specs import AttentionSpec, ComputeSpec, Field, Paging, Spec, WeightLayout


@dataclass(frozen=True, kw_only=True)
class LiveKeysSpec(Spec):
    kernel = "find_live_keys"


@dataclass(frozen=True, kw_only=True)
class ExpandSpec(ComputeSpec):
    kernel = "expand_latent"
    vectorised = ("content", "rope", "weight", "out", "rope_out")

    content: Field
    rope: Field | None
    width: int
    depth: int  # latent values per step of the product
    paging: Paging
    packing: WeightLayout


@dataclass(frozen=True, kw_only=True)
class HopperExpandSpec(ComputeSpec):
    kernel = "expand_heads"
    vectorised = ("content", "rope", "rope_out")
    gluon = True
    fills_registers = True

    content: Field
    rope: Field | None
    paging: Paging
    strip: int = 64  # the rows that one copy brings, which lie in one page

    @property
    def name(self) -> str:
        return "hopper_expansion"


@dataclass(frozen=True, kw_only=True)
class HopperPrefillSpec(AttentionSpec):
    kernel = "prefill_attention"
    gluon = True
    fills_registers = True

"""The spec of the products of many rows with each head's e4m3 matrix on sm_90."""

from dataclasses import dataclass

from .product_specs import PackedHeadsSpec


@dataclass(frozen=True, kw_only=True)
class HopperHeadsSpec(PackedHeadsSpec):
    kernel = "prefill_heads"
    gluon = True

    @property
    def name(self) -> str:
        return "hopper_packed_heads"

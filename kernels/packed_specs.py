"""Specs of the kernels that read packed weights. `steps/products.py` explains the constants that they pass on."""

from dataclasses import dataclass

from .moe_specs import ExpertSpec
from .specs import ComputeSpec, Packing, Spec

_WEIGHTS = [f"{name}{part}" for name in ("weight", "up", "shared_weight", "shared_up") for part in ("", "_scales")]


@dataclass(frozen=True, kw_only=True)
class PackedProductSpec(ComputeSpec):
    """`schedule.keys` is a tile's number of output columns."""

    depth: int
    parts: int
    fp8_rows: bool
    assembles: bool  # whether the kernel may hold inline assembly, which the interpreter cannot run

    def product_constants(self, packing: Packing, width: int) -> str:
        if self.fp8_rows:
            return f"{self.weight_constants(packing, width)}, STAGES={self.schedule.stages}"
        # A 4-bit code is scaled as it is widened, in bf16.
        exact = packing.code == "e4m3" or packing.scale in ("bfloat16", "e8m0", "e4m3")
        in_pairs = self.assembles and self.dtype == "bfloat16" and exact
        precision = "tf32" if self.tf32 else "ieee"
        tile = f"DEPTH={self.depth}, PARTS={self.parts}, STAGES={self.schedule.stages}"
        return f"{self.weight_constants(packing, width)}, IN_PAIRS={in_pairs}, PRECISION={precision!r}, {tile}"


@dataclass(frozen=True, kw_only=True)
class PackedProjectSpec(PackedProductSpec):
    skeleton = "packed_project"
    vectorised = ("rows", *(f"{name}{n}" for name in ("weight", "scales", "out") for n in range(4)))

    packing: Packing
    weights: int
    width: int
    aligned: bool  # whether every weight's number of outputs is a multiple of 16


@dataclass(frozen=True, kw_only=True)
class PackedExpertSpec(PackedProductSpec, ExpertSpec):
    skeleton = "packed_experts"
    vectorised = ("source", "out", "shared_source", "shared_out", *_WEIGHTS)

    routed: Packing
    shared: Packing | None
    # In bytes, of the rows of each tensor of the routed and the shared gate and up. Triton loses it between the two.
    alignments: tuple[tuple[int, ...], ...]

    @property
    def name(self) -> str:
        return f"packed_{super().name}"


@dataclass(frozen=True, kw_only=True)
class PackedHeadsSpec(PackedProductSpec):
    skeleton = "packed_heads"
    vectorised = ("source", "weight", "out")

    packing: Packing
    inputs: int
    outputs: int
    transposed: bool

    @property
    def scales_by_step(self) -> bool:
        """Whether a step of the transposed product lies in one block, whose scale can be applied to its result."""
        within = self.packing.block_rows % self.depth == 0 and self.packing.group % self.schedule.keys == 0
        return within and self.packing.code == "e4m3"


@dataclass(frozen=True, kw_only=True)
class QuantiseRowsSpec(Spec):
    """`schedule.rows` counts groups of 128 values."""

    skeleton = "quantise_rows"
    vectorised = ("rows", "codes")

    width: int
    native_fp8: bool

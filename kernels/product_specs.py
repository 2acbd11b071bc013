"""Specs of the projections and the experts. `schedule.keys` is a tile's number of output columns."""

from dataclasses import dataclass

from .specs import ComputeSpec, Spec, WeightLayout, padded


@dataclass(frozen=True, kw_only=True)
class ProductSpec(ComputeSpec):
    depth: int  # the input values in one run
    parts: int = 1  # the runs that a step multiplies side by side, on different warps
    assembles: bool = False  # whether the kernel may hold inline assembly, which the interpreter cannot run

    # Whether codes may be widened two to an instruction.
    in_pairs = property(lambda self: self.assembles and self.dtype == "bfloat16")


@dataclass(frozen=True, kw_only=True)
class ProjectSpec(Spec):
    kernel = "project"
    vectorised = ("rows", "width", "weight")

    weights: int
    depth: int
    parts: int
    whole_steps: bool  # whether the steps cover the input exactly


@dataclass(frozen=True, kw_only=True)
class PackedProjectSpec(ProductSpec):
    kernel = "packed_project"
    vectorised = ("rows", "weight", "weight_scales", "weight_out")

    packing: WeightLayout
    weights: int
    width: int
    aligned: bool  # whether every weight's number of outputs is a multiple of 16


@dataclass(frozen=True, kw_only=True)
class ProjectHeadsSpec(ProductSpec):
    kernel = "project_heads"
    vectorised = ("source", "weight", "out")

    inputs: int
    outputs: int


@dataclass(frozen=True, kw_only=True)
class ValueHeadsSpec(ProjectHeadsSpec):
    """After an attention of the same op, which writes only the rows. So the weights are loaded before the wait."""

    waits_itself = True


@dataclass(frozen=True, kw_only=True)
class PackedHeadsSpec(ProjectHeadsSpec):
    kernel = "packed_heads"

    packing: WeightLayout
    transposed: bool

    @property
    def scales_by_step(self) -> bool:
        """Whether a step of the transposed product lies in one block, whose scale can be applied to its result."""
        within = self.packing.block_rows % self.depth == 0 and self.packing.group % self.schedule.keys == 0
        return within and self.packing.code == "e4m3"


@dataclass(frozen=True, kw_only=True)
class QuantiseRowsSpec(Spec):
    """`schedule.rows` counts groups of 128 values."""

    kernel = "quantise_rows"
    vectorised = ("rows", "codes")

    width: int
    native_fp8: bool


@dataclass(frozen=True, kw_only=True)
class SortPairsSpec(Spec):
    """`schedule.keys` is the number of pairs that a program reads at a time."""

    kernel = "sort_pairs"

    top_k: int
    experts: int


@dataclass(frozen=True)
class ExpertKind:
    """One projection of the routed experts, or of the shared ones."""

    columns: int
    inputs: int  # of each part
    parts: int = 1  # into how many terms it is cut
    limit: float | None = None
    packing: WeightLayout | None = None
    # In bytes, of the rows of gate's and up's codes, scales and factors. Triton loses it between the two.
    alignments: tuple[int, ...] = ()

    is_packed = property(lambda self: self.packing is not None)


@dataclass(frozen=True, kw_only=True)
class ExpertSpec(ProductSpec):
    kernel = "project_experts"
    vectorised = tuple(
        kind + part
        for kind in ("routed", "shared")
        for part in ("", "_weight", "_up", "_weight_scales", "_up_scales", "_out")
    )

    activation: str | None  # given for the gate and up projections, and None for the down projection
    top_k: int
    experts: int
    routed: ExpertKind
    shared: ExpertKind | None
    scanned: int  # the most pairs that each program searches by itself; 0 if they come sorted

    padded_experts = property(lambda self: padded(self.experts))

    @property
    def name(self) -> str:
        return "packed_" * bool(self.routed.packing) + ("experts_up" if self.activation else "experts_down")


@dataclass(frozen=True, kw_only=True)
class HopperExpertSpec(ExpertSpec):
    kernel = "prefill_experts"
    gluon = True

    @property
    def name(self) -> str:
        return f"hopper_{super().name}"


@dataclass(frozen=True, kw_only=True)
class SumExpertsSpec(Spec):
    kernel = "sum_experts"
    vectorised = ("routed", "shared", "out")

    top_k: int
    experts: int
    size: int
    shared_parts: int

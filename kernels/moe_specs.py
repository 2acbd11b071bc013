"""Specs of the expert kernels. A pair is one token together with one of its `top_k` experts."""

from dataclasses import dataclass
from typing import ClassVar

from .specs import ComputeSpec, Spec


@dataclass(frozen=True, kw_only=True)
class SortPairsSpec(Spec):
    """`schedule.keys` is the number of pairs that a program reads at a time."""

    skeleton = "sort_pairs"

    top_k: int
    experts: int


@dataclass(frozen=True, kw_only=True)
class ExpertSpec(ComputeSpec):
    """One projection of every expert. `schedule.keys` is a tile's number of output columns."""

    skeleton = "expert_projection"
    vectorised: ClassVar[tuple[str, ...]] = (
        "source", "weight", "up", "out", "shared_source", "shared_weight", "shared_up", "shared_out",
    )  # fmt: skip

    activation: str | None  # given for the gate and up projections, and None for the down projection
    limit: float | None
    top_k: int
    experts: int
    size: int
    width: int
    shared_width: int
    shared_parts: int  # into how many terms the shared experts' down projection is cut
    depth: int  # input values per step of the product
    scanned: int  # the most pairs that each program searches by itself; 0 if they come sorted

    @property
    def name(self) -> str:
        return "experts_up" if self.activation else "experts_down"


@dataclass(frozen=True, kw_only=True)
class SumExpertsSpec(Spec):
    """`schedule.keys` is a tile's number of columns."""

    skeleton = "sum_experts"
    vectorised = ("routed", "shared", "out")

    top_k: int
    experts: int
    size: int
    shared_parts: int

"""The spec of the kernel that projects a few rows by several weights."""

from dataclasses import dataclass

from .specs import Spec


@dataclass(frozen=True, kw_only=True)
class ProjectSpec(Spec):
    """`schedule.keys` is a tile's number of output columns."""

    skeleton = "project"
    vectorised = ("rows", "width", *(f"weight{number}" for number in range(4)))

    weights: int
    parts: int  # how many stretches of the input a step multiplies side by side, on different warps
    depth: int  # the input values in each
    whole_steps: bool  # whether the steps cover the input exactly

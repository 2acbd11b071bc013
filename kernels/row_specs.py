"""Specs of the products of a single row. `schedule.keys` is a program's number of output columns."""

from dataclasses import dataclass

from .product_specs import ExpertSpec
from .specs import Spec


@dataclass(frozen=True, kw_only=True)
class ProjectRowSpec(Spec):
    kernel = "project_row"
    vectorised = ("rows", "rows_operand", "weight")

    weights: int
    width: int
    depth: int


@dataclass(frozen=True, kw_only=True)
class RowUpSpec(ExpertSpec):
    kernel = "row_experts_up"

    spread: int = 1  # of so many programs, one takes the shared experts, until these are done

    @property
    def name(self) -> str:
        return self.kernel


@dataclass(frozen=True, kw_only=True)
class RowDownSpec(RowUpSpec):
    """`schedule.rows` counts the token's experts."""

    kernel = "row_experts_down"
    waits_itself = True


@dataclass(frozen=True, kw_only=True)
class PacedPrefetchSpec(Spec):
    kernel = "paced_prefetch"

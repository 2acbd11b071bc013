"""Specs of an indexer's scores and of their selection."""

import math
from dataclasses import dataclass

from .specs import ComputeSpec, Field, Paging, Spec, Visibility, padded


@dataclass(frozen=True, kw_only=True)
class ScoresSpec(ComputeSpec):
    kernel = "indexer_scores"
    vectorised = ("q", "content", "scores")

    heads: int
    content: Field
    paging: Paging

    padded_heads = property(lambda self: padded(self.heads))


@dataclass(frozen=True, kw_only=True)
class HopperScoresSpec(ScoresSpec):
    kernel = "prefill_scores"
    gluon = True

    # Of one warpgroup: its queries, and the columns of its product.
    queries = property(lambda self: self.rows // max(1, len(self.schedule.worker_warps)))
    pairs = property(lambda self: self.queries * self.padded_heads)
    # The keys of a tile that always lie in one page.
    piece = property(lambda self: math.gcd(64, self.paging.page_size))

    @property
    def name(self) -> str:
        return "hopper_indexer_scores"


@dataclass(frozen=True, kw_only=True)
class HopperStepScoresSpec(HopperScoresSpec):
    kernel = "step_scores"

    # Shared memory, in tiles of 64 rows. Scales are given as much as the queries, so that the whole divides by both.
    query_tiles = property(lambda self: -(-self.pairs // 64))
    tiles = property(lambda self: self.stages + self.query_tiles * (2 if self.content.groups else 1))

    @property
    def name(self) -> str:
        return "hopper_indexer_step_scores"


@dataclass(frozen=True, kw_only=True)
class TopkSpec(Spec):
    kernel = "select_topk"
    vectorised = ("scores", "sources")

    visibility: Visibility

    levels = property(lambda self: (self.keys // 32).bit_length() - 1)


@dataclass(frozen=True, kw_only=True)
class HopperTopkSpec(TopkSpec):
    kernel = "select_row"
    gluon = True
    waits_itself = True

    least_sample = property(lambda self: self.rows)
    list_and_ring_bytes = property(lambda self: 8 * self.keys + 128 * self.threads * self.stages)

    @property
    def name(self) -> str:
        return "hopper_select_topk"


@dataclass(frozen=True, kw_only=True)
class BracketSpec(TopkSpec):
    kernel = "bracket_topk"


@dataclass(frozen=True, kw_only=True)
class BandSpec(TopkSpec):
    kernel = "list_band"


@dataclass(frozen=True, kw_only=True)
class WinnersSpec(Spec):
    kernel = "write_topk"
    vectorised = ("scores",)

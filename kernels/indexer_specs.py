"""Specs of an indexer's scores and of their selection."""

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

    @property
    def name(self) -> str:
        return "hopper_indexer_scores"


@dataclass(frozen=True, kw_only=True)
class TopkSpec(Spec):
    kernel = "select_topk"
    vectorised = ("scores", "sources")

    visibility: Visibility

    levels = property(lambda self: (self.keys // 32).bit_length() - 1)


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

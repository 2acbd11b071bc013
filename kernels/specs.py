"""Frozen descriptions of kernels. A spec holds everything that changes the generated source, and nothing else."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

# How a key's row is found.
#   sequence  sequence i is page i
#   tiles     a block table whose pages hold whole tiles: one lookup a tile
#   keys      any other block table: one lookup a key
#   slots     a contiguous list of slots for each query
Addressing = Literal["sequence", "tiles", "keys", "slots"]


@dataclass(frozen=True)
class Schedule:
    rows: int
    keys: int
    warps: int = 4
    stages: int = 1
    interior_loop: bool = False  # a second loop, without masking, over tiles that every row sees whole
    registers: int = 0  # the most that a thread may have; with 0, as many as fit


@dataclass(frozen=True)
class Visibility:
    """Which of the arguments that hide keys are present."""

    key_start: bool = False
    key_end: bool = False
    mask: Literal["bool", "additive"] | None = None
    hiding_threshold: float = 0.0
    holes: bool = False
    ragged: bool = False


@dataclass(frozen=True)
class Paging:
    addressing: Addressing = "sequence"
    page_size: int = 0  # known only with a block table
    flat: bool = False  # slot * row stride is the address


@dataclass(frozen=True)
class Field:
    """A run of values in each cache row."""

    width: int
    row_stride: int
    encoding: str = "plain"
    per_head: bool = False


@dataclass(frozen=True)
class Packing:
    """How a weight is stored. The defaults are those of one that is not packed."""

    code: str = "float"
    scale: str = ""
    block_rows: int = 1
    group: int = 1  # a block's columns
    levels: int = 0  # 1 with scales, and 2 with a factor for the whole matrix too

    def bytes_of(self, values: int) -> int:
        """Of a packed weight."""
        return values if self.code == "e4m3" else values // 2


@dataclass(frozen=True, kw_only=True)
class Spec:
    skeleton: ClassVar[str]
    # Operands for which Triton may specialise on alignment. No other argument can cause a recompilation.
    vectorised: ClassVar[tuple[str, ...]] = ()
    asserts: ClassVar[bool] = False
    gluon: ClassVar[bool] = False
    fills_registers: ClassVar[bool] = False  # so that its speed depends on the assembler
    contracts: ClassVar[bool] = True  # whether a product and a sum may become one instruction, with one rounding

    schedule: Schedule
    wide: bool = False  # 64-bit offsets
    overlaps_launch: bool = False  # starts while the kernel before it runs, and waits for it on the card

    @property
    def name(self) -> str:
        return self.skeleton


@dataclass(frozen=True, kw_only=True)
class ComputeSpec(Spec):
    dtype: str  # of the matrix products' operands
    tf32: bool = False
    native_fp8: bool = False

    def weight_constants(self, packing: Packing, width: int) -> str:
        """The arguments that describe a weight to the steps of `steps/products.py`."""
        stored = f"CODE={packing.code!r}, SCALE={packing.scale!r}, GROUP={packing.group}"
        return f"WIDTH={width}, {stored}, NATIVE_FP8={self.native_fp8}"


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(ComputeSpec):
    """Without `value`, heads share each row and the values are the `content`; with it, each head has its own."""

    skeleton = "attention"
    vectorised = ("q", "q_rope", "content", "rope", "value", "out", "partial")

    heads: int
    content: Field
    rope: Field | None
    value: Field | None
    paging: Paging
    visibility: Visibility
    selection_bits: bool = False
    positive_scale: bool = True
    softcap: bool = False
    cap_series: bool = field(default=False, repr=False)  # a slower tanh, which stays exact far below the cap
    sinks: bool = False
    invariant: bool = False
    overlaps_merge: bool = False  # lets the merge start early, as `overlaps_launch` does for a portable kernel
    bulk_copies: bool = False  # whole tiles by TMA, rather than row by row
    warpgroups: bool = False  # whether the portable skeleton's products become those of sm_90's warpgroups

    @property
    def biased(self) -> bool:
        """Whether scores, and so the `scale` argument, are natural rather than in base 2."""
        return self.visibility.mask == "additive"

    @property
    def balances(self) -> bool:
        """Whether the kernel can share out its work by the live lengths."""
        return self.value is None and self.visibility.key_end and not self.invariant

    @property
    def name(self) -> str:
        prefix = "hopper_" if self.gluon else ""
        if self.paging.addressing == "slots":
            return f"{prefix}gathered_attention"
        return f"{prefix}split_decode" if self.value is None else f"{prefix}causal_prefill"


@dataclass(frozen=True, kw_only=True)
class HopperLatentSpec(AttentionSpec):
    """Heads that share their rows, on three specialised warpgroups."""

    skeleton = "hopper_latent"
    gluon = True
    fills_registers = True

    overlaps_merge: bool = True


@dataclass(frozen=True, kw_only=True)
class HopperFewRowsSpec(HopperLatentSpec):
    """Up to 32 rows, on one warpgroup that computes and one that plans and copies."""

    skeleton = "hopper_few_rows"
    fills_registers = False

    @property
    def name(self) -> str:
        return super().name.replace("hopper_", "hopper_few_rows_")


@dataclass(frozen=True, kw_only=True)
class HopperPrefillSpec(AttentionSpec):
    """Keys and values that `expand_latent` wrote, on two computing warpgroups and a copying warp."""

    skeleton = "hopper_prefill"
    gluon = True

    overlaps_merge: bool = True


@dataclass(frozen=True, kw_only=True)
class MergeSpec(Spec):
    skeleton = "merge_splits"
    vectorised = ("partial", "out")

    width: int
    sinks: bool
    narrow: bool  # partial results are fp16 fractions of their peaks
    per_head: bool
    invariant: bool
    biased: bool = field(default=False, repr=False)  # as the attention that left the splits is


@dataclass(frozen=True, kw_only=True)
class ExpandSpec(ComputeSpec):
    skeleton = "expand_latent"
    vectorised = ("content", "rope", "weight", "out", "rope_out")

    content: Field
    rope: Field | None
    width: int
    depth: int  # latent values per step of the product
    paging: Paging
    packing: Packing = Packing()


@dataclass(frozen=True, kw_only=True)
class ProjectHeadsSpec(ComputeSpec):
    """`schedule.keys` is a tile's number of output columns."""

    skeleton = "project_heads"
    vectorised = ("source", "weight", "out")

    inputs: int
    outputs: int
    depth: int  # input values per step of the product


@dataclass(frozen=True, kw_only=True)
class WriteSpec(Spec):
    skeleton = "write_cache"
    vectorised = ("content", "rope", "new_content", "new_rope", *(f"a{number}" for number in range(8)))
    contracts = False

    content: Field
    rope: Field | None
    # The lines that compute a field's tile, where it is not simply loaded.
    content_lines: tuple[str, ...] = field(default=(), repr=False)
    rope_lines: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class SlotsSpec(Spec):
    skeleton = "cache_slots"
    asserts = True

    offsets: bool
    wrap: bool


@dataclass(frozen=True, kw_only=True)
class ScoresSpec(ComputeSpec):
    skeleton = "indexer_scores"
    vectorised = ("q", "content", "scores")

    heads: int
    fp8_query: bool
    content: Field
    paging: Paging
    visibility: Visibility


@dataclass(frozen=True, kw_only=True)
class TopkSpec(Spec):
    """The first round reads scores by key number; later rounds read the winners of the round before."""

    skeleton = "select_topk"
    vectorised = ("scores", "sources")

    first_round: bool
    visibility: Visibility


@dataclass(frozen=True, kw_only=True)
class ResolveSpec(Spec):
    """Turns selected key numbers into slots or, with `as_bits`, into one bit a key."""

    skeleton = "resolve_selection"

    paging: Paging
    visibility: Visibility
    distinct: bool
    as_bits: bool

"""Frozen descriptions of kernels. A spec holds everything that a kernel is specialised on, and nothing else."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

# How a key's row is found.
#   sequence  sequence i is page i
#   tiles     a block table whose pages hold whole tiles: one lookup a tile
#   keys      any other block table: one lookup a key
#   slots     a contiguous list of slots for each query
Addressing = Literal["sequence", "tiles", "keys", "slots"]


def padded(width: int) -> int:
    """A tile's size: a power of two, and no less than a matrix product takes."""
    return max(16, 1 << (width - 1).bit_length())


class Code(str):
    """Goes into a kernel's entry as it is."""

    def __repr__(self) -> str:
        return self


class Hook(NamedTuple):
    """A function that is emitted from the graph. A kernel gets it as the argument of this name."""

    name: str
    parameters: str
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Schedule:
    rows: int
    keys: int
    warps: int = 4
    stages: int = 1
    interior_loop: bool = False  # a second loop, without masking, over tiles that every row sees whole
    registers: int = 0  # the most that a thread may have; with 0, as many as fit
    # Of the further partitions of a warp-specialised kernel.
    worker_warps: tuple[int, ...] = field(default=(), repr=False)
    worker_registers: tuple[int, ...] = field(default=(), repr=False)
    slack: int = field(default=0, repr=False)  # by how many powers of two a score may exceed the running maximum


@dataclass(frozen=True)
class Visibility:
    """What a kernel must know of the arguments that hide keys."""

    key_end: bool = False
    mask: Literal["bool", "additive"] | None = None
    hiding_threshold: float = 0.0


@dataclass(frozen=True)
class Paging:
    addressing: Addressing = "sequence"
    page_size: int = 0  # known only with a block table
    flat: bool = False  # slot * row stride is the address


@dataclass(frozen=True)
class Field:
    """A run of values in each cache row. All but the first two follow from its `ir.formats.CacheFormat`."""

    width: int
    row_stride: int
    group: int = 0  # the 8-bit values that share a scale; 0 for floats
    scales_after_page: bool = False
    floors_scale: bool = False
    exponents: bool = False
    tail: int = 0
    scale_bytes: int = 0
    four_bit: bool = False

    coded = property(lambda self: self.width - self.tail)
    padded_width = property(lambda self: padded(self.width))
    groups = property(lambda self: self.group and -(-self.coded // self.group))
    padded_group = property(lambda self: self.group and (self.group if self.groups > 1 else self.padded_width))
    padded_groups = property(lambda self: self.group and self.padded_width // self.padded_group)


@dataclass(frozen=True)
class WeightLayout:
    """How a weight is stored. The defaults are those of one that is not packed."""

    code: str = "float"  # or "e4m3", "int4", "e2m1"
    scale: str = ""  # "e8m0", "e4m3", or the name of a float type
    block_rows: int = 1
    group: int = 1  # a block's columns

    per_byte = property(lambda self: 2 if self.code in ("int4", "e2m1") else 1)
    # A 4-bit code is scaled as it is widened, in bf16.
    widens_exactly = property(lambda self: self.code == "e4m3" or self.scale in ("bfloat16", "e8m0", "e4m3"))


@dataclass(frozen=True, kw_only=True)
class Spec:
    kernel: ClassVar[str]  # a function in `portable/` or `hopper/`
    # Arguments for which Triton may specialise on alignment. No other can cause a recompilation.
    vectorised: ClassVar[tuple[str, ...]] = ()
    asserts: ClassVar[bool] = False
    gluon: ClassVar[bool] = False
    fills_registers: ClassVar[bool] = False  # so that its speed depends on the assembler
    hints_copies: ClassVar[bool] = False  # gives its bulk copies a cache policy
    contracts: ClassVar[bool] = True  # whether a product and a sum may become one instruction, with one rounding
    waits_itself: ClassVar[bool] = False  # for the launch before it, and releases the next, so the entry does neither

    schedule: Schedule
    wide: bool = False  # 64-bit offsets
    overlaps_launch: bool = False  # starts while the kernel before it runs, and waits for it on the card
    awaits_products: bool = False  # see `OVERWRITES_OPERANDS`
    hooks: tuple[Hook, ...] = field(default=(), repr=False)

    rows = property(lambda self: self.schedule.rows)
    keys = property(lambda self: self.schedule.keys)
    threads = property(lambda self: 32 * self.schedule.warps)
    stages = property(lambda self: self.schedule.stages)
    index_type = property(lambda self: Code("tl.int64" if self.wide else "tl.int32"))

    @property
    def name(self) -> str:
        return self.kernel


@dataclass(frozen=True, kw_only=True)
class ComputeSpec(Spec):
    dtype: str  # of the matrix products' operands
    tf32: bool = False
    native_fp8: bool = False

    element = property(lambda self: Code(f"tl.{self.dtype}"))
    precision = property(lambda self: ("tf32" if self.tf32 else "ieee") if self.dtype == "float32" else None)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(ComputeSpec):
    """Without `value`, heads share each row and the values are the `content`; with it, each head has its own."""

    kernel = "attention"
    vectorised = ("q", "q_rope", "content", "rope", "value", "out", "partial")

    heads: int  # the rows of one query
    content: Field
    rope: Field | None
    value: Field | None
    paging: Paging
    visibility: Visibility
    late_scale: bool  # the softmax applies the scale, and `change_scores` does not
    invariant: bool = False
    bulk_copies: bool = False  # whole tiles by TMA, rather than row by row
    warpgroups: bool = False  # whether the portable kernel's products become those of sm_90's warpgroups

    output = property(lambda self: self.value or self.content)
    key_width = property(lambda self: self.content.width + (self.rope.width if self.rope else 0))
    gathers = property(lambda self: self.paging.addressing == "slots")
    # Whether scores, and so the `scale` argument, are natural rather than in base 2.
    biased = property(lambda self: self.visibility.mask == "additive")
    # Whether the kernel can share out its work by the live lengths.
    balances = property(lambda self: self.value is None and self.visibility.key_end and not self.invariant)

    @property
    def name(self) -> str:
        job = "gathered_attention" if self.gathers else "split_decode" if self.value is None else "causal_prefill"
        return f"hopper_{job}" if self.gluon else job


@dataclass(frozen=True)
class QueryPiece:
    side: int
    first: int
    width: int


@dataclass(frozen=True, kw_only=True)
class HopperLatentSpec(AttentionSpec):
    kernel = "latent_attention"
    gluon = True
    fills_registers = True
    waits_itself = True
    hints_copies = True

    query_pieces: tuple[QueryPiece, ...] = field(repr=False)  # held in registers; the rest stays in shared memory

    half = property(lambda self: self.content.width // 2)
    query_tail = property(lambda self: self.content.width - sum(piece.width for piece in self.query_pieces))
    # Whether the accumulators are rescaled under the next tile's scores. That takes one more barrier.
    rescales_early = property(lambda self: not (self.schedule.slack or self.content.groups))


@dataclass(frozen=True, kw_only=True)
class HopperFewRowsSpec(AttentionSpec):
    kernel = "few_rows_attention"
    gluon = True
    waits_itself = True
    hints_copies = True

    @property
    def name(self) -> str:
        return super().name.replace("hopper_", "hopper_few_rows_")


@dataclass(frozen=True, kw_only=True)
class MergeSpec(Spec):
    kernel = "merge_splits"
    vectorised = ("partial", "out")

    width: int
    narrow: bool  # partial results are fp16 fractions of their peaks
    per_head: bool
    invariant: bool
    biased: bool

    half = property(lambda self: padded(self.width) // 2)


@dataclass(frozen=True, kw_only=True)
class HopperMergeSpec(MergeSpec):
    kernel = "merge_in_lanes"
    gluon = True
    waits_itself = True

    @property
    def name(self) -> str:
        return "hopper_merge_splits"


@dataclass(frozen=True, kw_only=True)
class WriteSpec(Spec):
    kernel = "write_cache"
    vectorised = ("content", "rope", "new_content", "new_rope", "new_content_operand", "new_rope_operand")
    contracts = False

    content: Field
    rope: Field | None


@dataclass(frozen=True, kw_only=True)
class SlotsSpec(Spec):
    kernel = "cache_slots"
    asserts = True

    wrap: bool


@dataclass(frozen=True, kw_only=True)
class ResolveSpec(Spec):
    kernel = "resolve_selection"

    paging: Paging
    visibility: Visibility
    distinct: bool

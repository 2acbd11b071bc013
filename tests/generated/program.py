"""The choices that make up a generated program, and how a seed draws them.

The first choice in each list is the plainest, which is where a failure shrinks to. A choice that does not apply, such
as a soft cap under SDPA, is ignored. A *spelling* is drawn for every program. A *hazard* is something that a careless
rewrite gets wrong, and a program has up to three, of any of these kinds:

    algebra    laws that floats and integers do not obey
    effects    writes, aliases and gradients
    errors     indices that eager may reject
    near miss  a layer that only resembles attention
"""

import math
import random
import sys
from dataclasses import dataclass, field, fields

import torch

from tests.generated.detours import DETOURS
from tests.generated.effects import EFFECTS, ON_ALIASES

PAGE, SCALE, CAP = 4, 0.3, 1.5
# So many seeds in a row have the same sizes and dtype, which lets torch reuse its fake tensors' results.
SEEDS_OF_ONE_SIZE = 40
PAGED = ("pages", "slots")
INDEXED = ("index_copy_", "index_put_", "by sequence", "scatter_", *PAGED)
IN_PLACE = ("slice", "narrow", *INDEXED)
RANKED = ("topk", "argsort", "sort")
POWERS = ("exp", "reciprocal", "guarded", "floored")
EXPANDED = ("joined", "split")
FLOATS = ("float32", "float16", "bfloat16", "float64")
MISSES = (
    "nonlinear up-projection", "rounded up-projection", "up-projection scaled by key", "bias by key",
    "nonlinear adapter", "adapter of other rows", "adapter on the values alone", "values of other keys",
    "keys of other sequences", "rope per head", "rope of other keys", "heads swapped", "key overwritten",
    "cache cleared before attention", "cache cleared after attention", "weight changed before attention",
    "query changed after scores", "write after read", "write accumulates", "write skips a column", "squared scores",
    "scores scaled by key", "negated scores", "cap after mask", "scale after mask",
    "softmax over queries", "softmax over heads", "shift by key", "weights scaled by key", "weights returned",
    "weights zeroed", "normalised over another axis", "mask reversed", "mask changed after use", "values padded with 1",
    "smallest scores", "selection inverted", "selection returned", "selection by place", "gelu in the indexer",
    "large epsilon", "high clamp", "high floor", "sink not shifted", "picks overwritten", "index scale by query",
)  # fmt: skip
PENALTIES = (-1e4, -1e4, -1e9, -1e9, -2.0, -100.0, -3e4, -1e5, -1e30, -3e38, 1e4)
BOUNDS = (sys.maxsize, sys.maxsize - 5, -sys.maxsize, 2**62, 2**32 + 1, 2**31, 2**31 - 1, 32767, 127, 2, 0, -1, 1.5)
_ATTENTION, _INDEXER, _EXPERTS = {"subject": ("attention",)}, {"selection": RANKED}, {"subject": ("experts",)}
_SPELT_OUT = _ATTENTION | {"core": ("matmul", "einsum", "bmm", "multiply")}


def one_of(*choices):
    return field(default=choices[0], metadata={"choices": choices})


def size(*choices):
    return field(default=choices[0], metadata={"choices": choices, "size": True})


def hazard(kind, *choices, weight=1, needs=None, needs_for=None, default=None):
    """`needs` narrows spellings to those under which the hazard matters, and `needs_for` does so for one choice."""
    metadata = {"kind": kind, "hazards": choices, "weight": weight, "needs": needs or {}, "needs_for": needs_for or {}}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Program:
    subject: str = one_of(*["attention"] * 11, "experts", "experts", "indexer")
    kernels: str = one_of(*["reference"] * 8, "interpret")
    dynamo: bool = one_of(*[False] * 24, True)
    dynamic: bool = one_of(*[False] * 299, True)

    # Sizes often coincide, so that no check of shapes can stand in for a check of axes.
    precision: str = size(
        "float32", "float32", "float32", "float32", "float16", "float16", "bfloat16", "bfloat16", "float64"
    )
    batch: int = size(2, 1, 3, 4)
    heads: int = size(4, 2, 3, 1)
    queries: int = size(1, 2, 3, 4)
    past: int = size(7, 4, 1, 0)
    pages: int = size(*[3] * 7, 20)
    latent: int = size(16, 8)
    nope: int = size(8, 16, 4)
    rope: int = size(4, 8, 2, 0)
    value: int = size(8, 6, 16)
    rank: int = size(2, 1)
    index_heads: int = size(24, 4)
    index_width: int = size(6, 8)
    top_k: int = size(3, 4, 2)
    experts: int = size(5, 4)
    expert_width: int = size(8, 16)

    second_layer: str | None = one_of(*[None] * 38, "own caches", "same caches")
    source: str = one_of(*["given"] * 6, "projected", "normed", "rotated")
    counter: bool = one_of(False, False, False, False, True)
    write: str = one_of(*IN_PLACE, "cat", "out of place", "no cache")
    buffers: str = one_of("two", "two", "latent first", "rope first")
    layout: str = one_of("bsd", "sbd", "b1sd")
    read: str = one_of("whole", "live")
    form: str = one_of("joined", "joined", "split", "absorbed", "absorbed joined", "keys absorbed", "one einsum")
    projection: str = one_of(
        "linear", "matmul", "einsum", "tensordot", "separate", "bias", "addmm", "lora", "dora", "scaled rows", "blocks",
        "scaled latent", "keys first",
    )  # fmt: skip
    sharing: str = one_of("expand", "repeat", "repeat_interleave", "rotated halves", "rotated pairs")
    joining: str = one_of("cat", "rope first", "fill", "fill zeros")
    core: str = one_of("sdpa", "sdpa", "matmul", "einsum", "bmm", "baddbmm", "multiply", "padded sdpa")
    order: str = one_of("bhqs", "bqhs", "sqbh", "hsbq", "qshb")
    scale: str = one_of("scores", "query", "keys", "divide", "tensor", "per head")
    cap: bool = one_of(False, False, False, True)
    sink: bool = one_of(False, False, False, True)
    alibi: bool = one_of(False, False, False, True)
    mask: str = one_of("compare", "tril", "window", "padding", "bool input", "float input", "is_causal")
    hiding: str = one_of("masked_fill", "masked_fill_", "where", "add", "subtract", "assign")
    hidden_by: str = one_of("-inf", "minimum")
    softmax: str = one_of(
        "softmax", "softmax", "wider", "logsumexp", "log_softmax", "zeroed again", "nan_to_num", *POWERS
    )
    sink_in_sum: bool = one_of(False, True)
    normalised_late: bool = one_of(False, False, True)
    selection: str = one_of(*["none"] * 6, "given", "gathered", *RANKED)
    scattering: str = one_of("true", "false", "additive", "counted", "assigned", "amax", "matched")
    key_scales: bool = one_of(False, False, True)
    routing: str = one_of("given", "topk", "renormalised")
    expert_core: str = one_of("bmm", "fused", "einsum", "sorted", "grouped", "grouped")
    combination: str = one_of("sum", "einsum", "index_add", "scatter_add", "weighted first")
    counting: str = one_of("histc", "one_hot", "searchsorted")
    activation: str = one_of("silu", "gelu", "clamped")
    shared_expert: bool = one_of(False, False, True)

    # A finite number in place of the -inf that hides a key.
    fill: float | None = hazard("algebra", *PENALTIES, weight=2, needs=_ATTENTION)
    # A query that sees no key.
    blind: bool = hazard("algebra", True, default=False, needs=_ATTENTION | {"mask": ("bool input", "float input")})
    # What the keys that are not preferred lose, besides the mask.
    penalty: float | None = hazard("algebra", *PENALTIES, weight=4, needs=_ATTENTION)
    index_penalty: float | None = hazard(
        "algebra", *PENALTIES, weight=2, needs=_INDEXER | {"subject": ("attention", "indexer")}
    )
    penalty_form: str = one_of(
        "product", "one minus", "difference", "minus one", "distributed", "where", "masked_fill", "overwrite",
        "triangle", "input",
    )  # fmt: skip
    penalty_type: str | None = one_of(None, None, None, None, *FLOATS, "int32")
    preferred: str = one_of("half", "few", "last", "none")
    key_bias: bool = one_of(False, True)
    # How far a query sees, and the type and the origin of the positions that are compared.
    bound: int | None = hazard("algebra", *BOUNDS, weight=3, needs=_ATTENTION)
    bound_form: str = one_of("ahead", "behind", "end", "start", "shifted keys", "negated")
    bound_is_input: bool = one_of(False, True)
    position_type: str = hazard(
        "algebra", "int32", "int32", "int16", "int8", "uint8", "bfloat16", "float16", default="int64", needs=_ATTENTION
    )
    origin: str | None = hazard("algebra", "top", "bottom", "large", needs=_ATTENTION)
    # An input that is far from 1, and that the program scales back.
    magnified: str | None = hazard(
        "algebra", "q", "latent", "latent", "weight", "index_q", "index_keys", "hidden", "route_weights", weight=4,
        needs={"precision": ("float16", "float16", "float16", "bfloat16", "float32")},
        needs_for={
            "q": _ATTENTION, "latent": _ATTENTION | {"form": EXPANDED}, "weight": _ATTENTION, "index_q": _INDEXER,
            "index_keys": _INDEXER, "hidden": _EXPERTS, "route_weights": _EXPERTS | {"routing": ("given",)},
        },
    )  # fmt: skip
    magnitude: float = one_of(8192, 3000, 2**-12)
    restored: str = one_of("divide", "multiply", "tensor", "halves", "after the product")
    # A constant that its type changes, as a scale or as the fill.
    constant: tuple | None = hazard(
        "algebra", (2.7, "int64"), (0.3, "int32"), (300, "uint8"), (0.3, "bool"), (1e-8, "float16"), (0.3, "bfloat16"),
        (1.003, "bfloat16"), (-1e5, "float16"), (-1e4, "int8"), (-1e9, "int16"), (0.0, "float32"), (-0.5, "float64"),
        weight=3, needs=_SPELT_OUT,
    )  # fmt: skip
    constant_form: str = one_of("cast", "full", "tensor", "product", "fill_")
    constant_use: str = one_of("scores", "query", "latent", "fill", "bias", "index scores")
    # A large number that is added to the scores and taken away again, or that cancels in a bias.
    cancelling: str | None = hazard("algebra", "scores", "shift", "bias", "scaled bias", needs=_SPELT_OUT)
    unit_axis: str | None = hazard(
        "algebra", "latent", "nope", "value", "index_heads", "index_width", "top_k", "experts", "expert_width",
        weight=2,
        needs_for={"index_heads": _INDEXER, "index_width": _INDEXER, "experts": _EXPERTS, "expert_width": _EXPERTS},
    )  # fmt: skip
    # The up-projection as a chain of matrices, which meet at `rank`.
    factorised: str | None = hazard(
        "algebra", "keys", "values", "both", "thrice", weight=2, needs=_ATTENTION | {"form": EXPANDED}
    )
    # An operand with an axis of size 1, where the other has a real one.
    broadcast: str | None = hazard(
        "algebra", "q", "weight", "mask", "index_weights", "index_q", "route_weights",
        needs_for={"index_weights": _INDEXER, "index_q": _INDEXER, "route_weights": _EXPERTS},
    )  # fmt: skip

    # Keys and their mask as two parts that are joined, at the same key or not.
    parted: str | None = hazard(
        "algebra", "alike", "alike", "alike", "elsewhere", weight=3,
        needs=_ATTENTION | {"form": ("absorbed", "joined"), "selection": ("none", "given", "topk")},
    )  # fmt: skip

    # These two hold pairs of a name and a seed, which chooses the call that it follows.
    detours: tuple = hazard("algebra", *DETOURS, weight=9, default=())
    effects: tuple = hazard("effects", *EFFECTS, weight=14, default=())
    # The input that a second one is a view of. An effect then reads or writes the view.
    alias: str | None = hazard(
        "effects", "latents", "latents", "ropes", "weight", "q", "new", "positions", "visible", "index_keys", "hidden",
        weight=4, needs={"buffers": ("two",), "write": IN_PLACE},
        needs_for={"visible": {"mask": ("bool input",)}, "index_keys": _INDEXER, "hidden": _EXPERTS},
    )  # fmt: skip
    one_memory: str | None = hazard(
        "effects", "side by side", "overlapping", needs=_ATTENTION | {"buffers": ("two",), "write": IN_PLACE}
    )
    # Rows of a cache that are written back into it, and how they are copied first.
    moved: str | None = hazard(
        "effects", "right", "left", "sequences", "new rows", weight=2,
        needs=_ATTENTION | {"write": IN_PLACE[:6], "pages": (20, 3), "kernels": ("interpret", "reference")},
    )  # fmt: skip
    copy: str = one_of("clone", "clone", "to", "times one", "cat")
    # The input that needs a gradient, and how that leaves the program.
    learned: str | None = hazard(
        "effects", "weight", "q", "new", "gate", "hidden", weight=2,
        needs_for={"weight": _ATTENTION, "q": _ATTENTION, "new": _ATTENTION, "gate": _EXPERTS, "hidden": _EXPERTS},
        needs={"outlet": ("returned", "add_", "copy_", "view", "detached")},
    )  # fmt: skip
    outlet: str = one_of(*["returned"] * 9, "add_")

    bad_index: str | None = hazard(
        "errors", "positions", "table", "indices", "expert_ids", weight=7,
        needs_for={
            "positions": _ATTENTION | {"write": INDEXED}, "table": _ATTENTION | {"write": PAGED},
            "indices": _ATTENTION | {"selection": ("given", "gathered")},
            "expert_ids": _EXPERTS | {"routing": ("given",)},
        },
    )  # fmt: skip
    bad_value: str = one_of("size", "beyond", "minus one", "from the end", "below", "plus 2**32")

    miss: str | None = hazard("near miss", *MISSES, weight=6, needs=_ATTENTION)
    expert_miss: str | None = hazard(
        "near miss", "weighted inputs", "weights of other rows", "other tokens", "bias", weight=2, needs=_EXPERTS
    )

    def __repr__(self):
        return f"Program({', '.join(f'{name}={value!r}' for name, value in self.changes.items())})"

    @property
    def changes(self):
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    @property
    def hazards(self):
        return {f.name: getattr(self, f.name) for f in _HAZARDS if getattr(self, f.name) != f.default}

    @property
    def kinds(self):
        return sorted({f.metadata["kind"] for f in _HAZARDS if f.name in self.hazards})

    @property
    def dtype(self):
        return getattr(torch, self.precision)

    @property
    def hidden_score(self):
        if self.fill is not None:
            return within(self.fill, self.dtype)
        return -math.inf if self.hidden_by == "-inf" else torch.finfo(self.dtype).min

    @property
    def start(self):
        return 0 if self.write == "no cache" else self.past + (self.pages - 3) * PAGE

    @property
    def capacity(self):
        return self.start + self.queries if self.write in ("cat", "no cache") else self.pages * PAGE

    @property
    def keys(self):
        return self.start + self.queries if self.read == "live" else self.capacity

    @property
    def cut(self):
        """The first key of the second part."""
        return self.keys // 2 if self.parted and self.selection != "gathered" else 0

    @property
    def is_grouped(self):
        """The grouped product takes aligned rows of bf16, and leaves those that its offsets miss uninitialised."""
        is_aligned = self.precision == "bfloat16" and self.latent % 8 == self.expert_width % 8 == 0
        keeps_its_ids = not (self.effects or self.detours or self.bad_index or self.learned)
        return self.expert_core == "grouped" and is_aligned and keeps_its_ids

    @property
    def uses_sdpa(self):
        return self.core.endswith("sdpa") and self.form in ("joined", "absorbed joined")


_HAZARDS = [f for f in fields(Program) if "kind" in f.metadata]


def within(number, dtype):
    """`masked_fill` and `full` refuse a number that their type cannot hold. A model then takes a smaller one."""
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return number if abs(number) <= limits.max else math.copysign(limits.max // 4, number)


def draw(seed, attempt=0):
    """A further `attempt` gives another program, for a seed whose first is one that eager cannot run."""
    sizes, rng = random.Random(f"sizes {seed // SEEDS_OF_ONE_SIZE}"), random.Random(f"{seed} {attempt}")
    spellings = [f for f in fields(Program) if "choices" in f.metadata]
    chosen = {f.name: (sizes if "size" in f.metadata else rng).choice(f.metadata["choices"]) for f in spellings}
    count, inserted = rng.choice((0, 1, 1, 1, 2, 2, 3)), {"effects": (), "detours": ()}
    for each in rng.choices(_HAZARDS, [f.metadata["weight"] for f in _HAZARDS], k=count):
        chosen[each.name] = choice = rng.choice(each.metadata["hazards"])
        for name, allowed in (each.metadata["needs"] | each.metadata["needs_for"].get(choice, {})).items():
            chosen[name] = rng.choice(allowed)
        name, choice = ("effects", rng.choice(ON_ALIASES)) if each.name == "alias" else (each.name, choice)
        if name in inserted:
            inserted[name] += ((choice, rng.randrange(10**6)),)
    chosen |= inserted
    if chosen.get("unit_axis"):
        chosen[chosen["unit_axis"]] = 1
    if chosen["subject"] == "indexer" and chosen["selection"] not in RANKED:
        chosen["selection"] = rng.choice(RANKED)
    if chosen["precision"] == "float64":
        chosen["kernels"] = "reference"
    # They go into the recording, which has its sizes written out.
    chosen["dynamic"] &= not any(inserted.values())
    chosen["dynamo"] |= chosen["dynamic"]
    return Program(**chosen)

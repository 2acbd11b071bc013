"""The suite's cases and their error bounds."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

VALUES = 512
V32, V4, V41, V41_FP4 = "V3.2", "V4", "V4.1", "V4.1 4-bit"
BOTH, HEADS = (False, True), (64, 128)


class Bound(NamedTuple):
    """Each value meets the absolute or the relative bound, and the whole tensor that on 1 - cosine."""

    absolute: float
    relative: float
    cosine: float = 1e-7


@dataclass(frozen=True)
class Dense:
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    varying: bool  # `keys` is the mean length
    causal: bool
    some_empty: bool = False
    seed: int = 0

    @property
    def kind(self) -> str:
        return "dense decoding" + ", several key heads" * (self.key_heads > 1)

    @property
    def bounds(self) -> dict[str, Bound]:
        return {"out": Bound(8e-4, 2.01 / 128, 5e-6), "lse": Bound(1e-6, 8.01 / 65536)}

    def shrunk(self, batch: int) -> "Dense":
        return replace(self, batch=min(self.batch, batch), keys=min(self.keys, 140))


class Selection(NamedTuple):
    """One cache of a sparse decoding, and what each query picks from it."""

    layout: str
    keys: int
    topk: int
    block_size: int
    cut: bool = False  # by a length for each sequence


@dataclass(frozen=True)
class Sparse:
    batch: int
    queries: int
    heads: int
    selections: tuple[Selection, ...]
    varying: bool = True
    sinks: bool = True
    some_empty: bool = False
    invalid: float = 0  # the share of indices that are -1
    seed: int = 0

    @property
    def width(self) -> int:
        return 576 if self.selections[0].layout == V32 else VALUES

    @property
    def kind(self) -> str:
        return f"sparse decoding, {self.selections[-1].layout}"

    @property
    def bounds(self) -> dict[str, Bound]:
        return {"out": Bound(1e-3, 2.01 / 128, 5e-6), "lse": Bound(1e-6, 8.01 / 65536)}

    def shrunk(self, batch: int) -> "Sparse":
        smaller = tuple(each._replace(keys=min(each.keys, 1024), topk=min(each.topk, 576)) for each in self.selections)
        return replace(self, batch=min(self.batch, batch), queries=min(self.queries, 4), selections=smaller)


@dataclass(frozen=True)
class Prefill:
    queries: int
    keys: int
    count: int
    heads: int
    width: int
    sinks: bool = False
    cut: bool = False
    some_empty: bool = False
    amplified: bool = False  # a few keys are up to 256 times as large
    cosine: float = 7e-6
    seed: int = 0

    kind = "sparse prefill"

    @property
    def bounds(self) -> dict[str, Bound]:
        if self.amplified:
            return {"out": Bound(1, 1, self.cosine), "lse": Bound(1e-5, 4.01 / 65536), "largest": Bound(1, 1)}
        logits = Bound(1e-6, 2.01 / 65536)
        return {"out": Bound(8e-4, 3.01 / 128, self.cosine), "lse": logits, "largest": logits}

    def shrunk(self, batch: int) -> "Prefill":
        return replace(self, queries=min(self.queries, batch), keys=min(self.keys, 592), count=min(self.count, 512))


Case = Dense | Sparse | Prefill


def all_cases() -> dict[str, list[Case]]:
    """By kind. The suite also checks the results of the cases that it times, and those come last."""
    kinds: dict[str, list[Case]] = {}
    cases: list[Case] = [*_dense(), *_sparse_before_v41(), *_sparse_v41(), *_prefills()]
    for seed, case in enumerate(cases):
        kinds.setdefault(case.kind, []).append(replace(case, seed=seed))
    return kinds | {"timed sizes": [replace(case, seed=seed) for seed, case in enumerate(_timed())]}


def _dense() -> Iterator[Dense]:
    for heads, key_heads, causal in product((1, 3, 9, 63, 64, 126, 128), (1, 2, 3, 8), BOTH):
        if heads % key_heads == 0:
            for batch, queries, keys, varying in product((1, 2, 6, 64), (1, 2, 4), (20, 140, 4096), BOTH):
                yield Dense(batch, queries, keys, heads, key_heads, varying, causal)
            yield Dense(128, 2, 4096, heads, key_heads, True, causal, some_empty=True)


def _pairs(caches: list[tuple[str, bool]], *sizes: list[tuple[int, int, int]]) -> Iterator[tuple[Selection, ...]]:
    """Every choice of sizes for one or two caches, each given as its layout and whether it is cut."""
    choices = (
        [Selection(layout, *size, cut) for size in own] for (layout, cut), own in zip(caches, sizes, strict=False)
    )
    return product(*choices)


def _batches(caches: list[tuple[str, bool]], smallest: int) -> list[tuple[int, bool]]:
    """Sizes, and whether their lengths vary."""
    return [(smallest, True), (74, True), *[(74, False)] * (not any(cut for _, cut in caches)), (321, True)]


def _corners(caches: list[tuple[str, bool]], heads: int, smallest: int) -> Iterator[Sparse]:
    sizes = [(512, 64, 61), (650, 576, 53)]
    for selections, (batch, varying) in product(_pairs(caches, sizes, sizes), _batches(caches, smallest)):
        for sinks, some_empty, invalid in filter(any, product(BOTH, BOTH, (0, 1))):
            yield Sparse(batch, 3, heads, selections, varying, sinks, some_empty, invalid)


def _sparse_before_v41() -> Iterator[Sparse]:
    sizes = [(512, 64, 2), (512, 64, 64), (512, 64, 69), (1024, 576, 2), (1024, 576, 61)]
    sizes += [(2046, 2048, 2), (2046, 2048, 64), (2046, 2048, 576)]
    v4 = [[(V4, cut) for cut in cuts] for count in (1, 2) for cuts in product(BOTH, repeat=count)]
    for caches, heads in product([[(V32, False)], *v4], HEADS):
        for selections, (batch, varying), queries in product(_pairs(caches, sizes, sizes), _batches(caches, 4), (1, 3)):
            yield Sparse(batch, queries, heads, selections, varying)
        yield from _corners(caches, heads, 4)


def _sparse_v41() -> Iterator[Sparse]:
    shared = [(512, 64, 5), (512, 64, 69), (1024, 576, 2)]
    first = [*shared, (1024, 576, 61), (2046, 2048, 1), (2046, 2048, 64), (2046, 2048, 576)]
    second = [*shared, (1024, 576, 123), (2046, 2048, 1), (2046, 2048, 576)]
    # The suite draws these options, from this seed and in this order.
    draw = random.Random(0)
    for extra, heads in product((None, V41, V41_FP4), HEADS):
        caches = [(V41, draw.choice(BOTH))]
        caches += [(extra, draw.choice((False, True, True)))] if extra else []
        for selections, (batch, varying), queries in product(
            _pairs(caches, first, second), _batches(caches, 4), (1, 3)
        ):
            yield Sparse(batch, queries, heads, selections, varying, sinks=draw.randint(0, 1) == 1)
        yield from _corners(caches, heads, 1)
    for extra in (V41, V41_FP4):
        yield Sparse(4, 3, 128, (Selection(V41, 512, 128, 64), Selection(extra, 512, 100, 64)))


def _prefills() -> Iterator[Prefill]:
    uneven = [(592, 128), (1840, 256), (1592, 384), (1521, 512), (95, 128), (153, 256), (114, 384)]
    for (width, is_v41), heads in product([(512, False), (576, False), (512, True)], HEADS):
        base = Prefill(0, 0, 0, heads, width, cosine=1e-5 if is_v41 else 7e-6)
        for (keys, count), queries in product([(128, 128), (256, 256), (512, 512), *uneven], (1, 62, 213)):
            yield replace(base, queries=queries, keys=keys, count=count)
        # Before V4.1, each of these is drawn twice.
        for (keys, count), queries, sinks, cut, again in product(uneven, (62, 213), BOTH, BOTH, BOTH):
            yield replace(
                base, queries=queries, keys=keys, count=count, sinks=sinks, cut=cut, amplified=again and is_v41
            )
        base = replace(base, sinks=True, cut=True)
        for queries, keys, count in [(1, 128, 128), (1, 256, 256), (1234, 4321, 4096), (4096, 2048, 2048)]:
            for amplified in BOTH[: 1 + is_v41]:
                yield replace(base, queries=queries, keys=keys, count=count, some_empty=True, amplified=amplified)
        for queries, keys, count in [
            (1, 32, 2048),
            (1024, 32, 2048),
            (1, 64, 8192),
            (1024, 64, 8192),
            (70000, 256, 256),
        ]:
            yield replace(base, queries=queries, keys=keys, count=count)


def _timed() -> Iterator[Case]:
    for causal, queries, keys in product(BOTH, (1, 2), (4096, 8192, 16384, 32768)):
        yield Dense(128, queries, keys, 128, 1, True, causal)
    for batch in (2, 64, 74, 128):
        yield Sparse(batch, 2, 128, (Selection(V32, 32768, 2048, 64),))
    for heads, count, block_size in [(64, 512, 64), (128, 1024, 64), (64, 1024, 2), (128, 1024, 2)]:
        selections = Selection(V4, 16384, 128, 256), Selection(V4, 16384, count, block_size, cut=block_size == 2)
        yield from (Sparse(batch, 2, heads, selections) for batch in (2, 64, 74, 128, 148, 256))
    for heads, layout in product(HEADS, (V32, V4)):
        yield Sparse(148, 2, heads, (Selection(layout, 32768, 16384, 64),))
    for heads, extra in product(HEADS, (V41, V41_FP4)):
        selections = Selection(V41, 256, 128, 256), Selection(extra, 2048, 512, 64)
        yield from (Sparse(batch, 4, heads, selections) for batch in (64, 128, 256, 512))
        yield Sparse(1, 4096, heads, (Selection(V41, 4096, 128, 64), Selection(extra, 4096, 512, 64)), varying=False)
    for keys in (8192, 32768, 65536, 98304, 131072):
        yield Prefill(4096, keys, 2048, 128, 576, sinks=True)
    for heads, keys in product(HEADS, (8192, 32768, 49152, 65536)):
        yield Prefill(4096, keys, 8 * heads, heads, 512, sinks=True)
    for heads, keys in product(HEADS, (4096, 8192, 32768)):
        yield Prefill(4096, keys, 640, heads, 512, sinks=True, cosine=1e-5)

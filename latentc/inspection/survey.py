"""What the backend does with each layer of a transformers model, found without weights or a card."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

import torch

from ..integrations import alike_layers, weightless
from ..integrations.checkpoints.config import describe
from ..integrations.checkpoints.errors import ModelError
from ..kernels.targets import Target

# A layer is an item of the outermost list of modules.
_LAYER = re.compile(r".*?\.\d+(?=\.|$)")
# The cache is measured at two lengths this far apart, so what does not grow with the context is left out.
_GROWTH = 1024
_NEEDS_OUR_LOADER = (
    "The checkpoint is quantised, so this holds only if latentc.from_pretrained loads it. "
    "transformers' own loader hides the layers in modules that are not lowered, or dequantises them."
)
_AS_IF_UNQUANTISED = "The ops above are those of the unquantised model. This checkpoint may get none of them."


@dataclass(frozen=True)
class Match:
    op: str
    form: str | None
    kernels: tuple[str, ...]
    shapes: str
    source: str


@dataclass(frozen=True)
class Miss:
    what: str
    reason: str
    source: str


@dataclass
class Layer:
    module: str  # "" for whatever lies outside the layers
    cache_bytes_per_token: int = 0
    matched: list[Match] = field(default_factory=list)
    declined: list[Miss] = field(default_factory=list)


@dataclass
class Survey:
    model_type: str
    dtype: str
    card: str
    batch: int
    queries: int
    context: int
    graphs: int
    ops: dict[str, int]
    cache_bytes_per_token: int
    layers: list[Layer]
    notes: list[str]
    weight_formats: list[str] = field(default_factory=list)  # of those that stay packed
    weight_bytes: int | None = None  # None for a format that latentc cannot load
    cache_bytes: int = 0
    card_bytes: int | None = None
    cards: int | None = None  # the fewest that hold the weights and the cache

    def __str__(self) -> str:
        sizes = f"batch {self.batch}, {self.queries} new of {self.context:,} tokens in a static cache"
        packed = f" with {' and '.join(self.weight_formats)} weights" if self.weight_formats else ""
        lines = [f"{self.model_type} in {self.dtype}{packed} on {self.card}: {sizes}"]
        for _, alike in itertools.groupby(self.layers, _likeness):
            lines += ["", *_describe(list(alike))]
        ops = ", ".join(f"{count} {op}" for op, count in self.ops.items()) or "nothing matched"
        declined = sum(len(layer.declined) for layer in self.layers)
        lines += ["", f"In all: {ops}; {declined} declined; {self.cache_bytes_per_token:,} cache bytes a token."]
        if self.weight_bytes is not None:
            memory = f"The weights take {_size(self.weight_bytes)}, and the cache {_size(self.cache_bytes)}"
            cards = self.card_bytes and f"{self.cards} card{'s' * (self.cards != 1)} of {_size(self.card_bytes)}"
            lines += [f"{memory}: at least {cards}." if cards else f"{memory}."]
        lines += [f"Dynamo cut the call into {self.graphs} graphs."] * (self.graphs > 1)
        return "\n".join(lines + self.notes)


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _likeness(layer: Layer) -> Any:
    return layer.module.rpartition(".")[0], layer.cache_bytes_per_token, layer.matched, layer.declined


def _describe(alike: list[Layer]) -> Iterator[str]:
    first = alike[0]
    name = first.module + (f"-{alike[-1].module.rpartition('.')[2]}" if alike[1:] else "")
    yield f"{name}: {first.cache_bytes_per_token:,} cache bytes a token" if name else "outside the layers"
    for match in first.matched:
        yield f"  {match.op}{f', {match.form} form' if match.form else ''}, from {PurePath(match.source).name}"
        yield f"      {match.shapes}"
        yield f"      kernels: {', '.join(match.kernels)}"
    for miss in first.declined:
        yield f"  declined {miss.what} at {PurePath(miss.source).name}: {miss.reason}"
    if not first.matched and not first.declined:
        yield "  no latent attention, indexer or routed experts found"


def survey(
    name: str, target: Target, dtype: str | None, batch: int, queries: int, context: int, card_bytes: int | None = None
) -> Survey:
    described = describe(name, {"return_dict": True})
    config, notes, formats, refusal = described.config, described.notes, [], None
    model = weightless.build(config, getattr(torch, dtype) if dtype else config.dtype or torch.bfloat16)
    if described.quantisation is not None:
        try:
            formats = weightless.pack(model, described)
            notes.append(_NEEDS_OUR_LOADER)
        except ModelError as error:
            refusal = Miss("weights", str(error), str(described.path))
            notes.append(_AS_IF_UNQUANTISED)
    cache, repeats = weightless.started_cache(model, batch, context), alike_layers.repeats_in(model.get_decoder())
    with alike_layers.skipping(model.get_decoder(), repeats):
        longer = weightless.started_cache(model, batch, context + _GROWTH)
        growth = zip(weightless.cache_bytes(cache), weightless.cache_bytes(longer), strict=True)
        layers = _layers_of(model, [(more - less) // (batch * _GROWTH) for less, more in growth])
        explanation = weightless.explain_step(model, cache, batch, queries)

    def layer_at(module: str) -> Layer:
        path = _layer_path(module)
        return layers.setdefault(path, Layer(path))

    for op in explanation.rewrites:
        kernels = tuple(kernel.identifier for kernel in op.preview.kernels(target))
        layer_at(op.module).matched.append(Match(op.op, op.form, kernels, op.shapes, op.source))
        notes += op.preview.notes(target)
    for declined in explanation.declined:
        layer_at(declined.module).declined.append(Miss(declined.what, declined.reason, declined.source))
    paths = {module: path for path, module in model.named_modules()}
    for repeat, first in repeats.items():
        layers[_layer_path(paths[repeat])] = replace(layer_at(paths[first]), module=_layer_path(paths[repeat]))
    if refusal is not None:
        layer_at("").declined.append(refusal)
    weights, held = None if refusal else weightless.weight_bytes(model), sum(weightless.cache_bytes(cache))
    return Survey(
        model_type=config.model_type,
        dtype=str(model.dtype).removeprefix("torch."),
        card=f"sm_{target.arch}",
        batch=batch,
        queries=queries,
        context=context,
        graphs=len(explanation.graphs),
        ops=dict(Counter(match.op for layer in layers.values() for match in layer.matched)),
        cache_bytes_per_token=sum(layer.cache_bytes_per_token for layer in layers.values()),
        layers=list(layers.values()),
        notes=list(dict.fromkeys(notes + explanation.notes)),
        weight_formats=formats,
        weight_bytes=weights,
        cache_bytes=held,
        card_bytes=card_bytes,
        cards=-(-(weights + held) // card_bytes) if weights and card_bytes else None,
    )


def _layer_path(module: str) -> str:
    found = _LAYER.match(module)
    return found[0] if found else ""


def _layers_of(model: Any, bytes_per_token: list[int]) -> dict[str, Layer]:
    """A module's `layer_idx` is its place in the cache. One layer may have several."""
    places: dict[str, set[Any]] = {}
    decoder = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if module in decoder and (path := _layer_path(name)):
            places.setdefault(path, set()).add(getattr(module, "layer_idx", None))
    sizes = dict(enumerate(bytes_per_token))
    return {path: Layer(path, sum(sizes.pop(place, 0) for place in own)) for path, own in places.items()}

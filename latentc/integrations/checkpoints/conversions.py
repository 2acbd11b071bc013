"""Follows transformers' own renaming and stacking of a checkpoint's tensors, and has the scales go along."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading

from .errors import ModelError
from .files import Checkpoint, Stored, StoredWeight, weight_name
from .modules import LEVELS, Packing

# Scales are given these names on their way in, which none of the model's own patterns match.
_RAW = tuple(f"raw{level}" for level in LEVELS)
# And tensors that nothing needs are given this one.
SPARE = "latentc_spare"
_STACKS = [loading.MergeModulelist], [loading.MergeModulelist, loading.Concatenate]


class Routes:
    """Where each packed tensor of `checkpoint` goes in `model`, which has no weights yet."""

    def __init__(self, model: Any, checkpoint: Checkpoint, conversions: list[Any]) -> None:
        self.packings: dict[str, Packing] = {}
        self._names: dict[str, str] = {}
        self._divides = False
        self._renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        state = model.state_dict()
        sources: dict[str, dict[str | None, list[Stored]]] = defaultdict(lambda: defaultdict(list))
        for tensor in checkpoint.tensors.values():
            name = weight_name(tensor.name)
            target, pattern = loading.rename_source_key(
                name, self._renamings, converters, model.base_model_prefix, state
            )
            if target not in state and name in state:
                target, pattern = name, None
            if target in state and state[target].ndim > 1 and state[target].is_floating_point():
                sources[target][pattern].append(tensor)
        for target, parts in sources.items():
            self._route(checkpoint, target, tuple(state[target].shape), parts, by_pattern.get(next(iter(parts))))

    def _route(
        self,
        checkpoint: Checkpoint,
        target: str,
        shape: tuple[int, ...],
        parts: dict[Any, list[Stored]],
        converter: Any,
    ) -> None:
        tensors, count = [tensor for part in parts.values() for tensor in part], 1
        if converter is not None and _is_stack(converter):
            count = len(converter.source_patterns)
            _expect_every_expert(target, shape[0], parts, converter.source_patterns)
            shape = (shape[1] // count, shape[2])
        elif converter is not None and (
            narrow := [t for t in tensors if t.dtype is None or t.dtype.itemsize == 1 or t.kind == "I32"]
        ):
            raise ModelError(
                f"{narrow[0]} is quantised, and transformers rearranges it in a way that its scales cannot follow"
            )
        weights = [checkpoint.weight(tensor, shape) for tensor in tensors]
        packings = [weight and _packing(weight, count) for weight in weights]
        for tensor, packing in zip(tensors, packings, strict=True):
            if packing != packings[0]:
                raise ModelError(f"{tensor} is stored otherwise than {tensors[0]}, with which it is stacked")
        if packings[0] is not None:
            self.packings[target] = packings[0]
        for weight in filter(None, weights):
            self._divides |= weight.divides
            self._names |= dict.fromkeys(map(self._renamed, weight.spare), SPARE)
            name = self._renamed(weight_name(weight.codes.name))
            self._names[self._renamed(weight.codes.name)] = name
            for level, raw in zip((weight.scales, weight.factor), _RAW, strict=True):
                if level is not None:
                    self._names[self._renamed(level.name)] = (
                        f"{name}_{raw}" if converter is None else _with_leaf(name, raw)
                    )

    def _renamed(self, name: str) -> str:
        return loading.rename_source_key(name, self._renamings, [])[0]

    def added_to(self, conversions: list[Any]) -> list[Any]:
        stacks = [each for each in conversions if isinstance(each, loading.WeightConverter) and _is_stack(each)]
        ours = []
        for level, raw in zip(LEVELS, _RAW, strict=True):
            shaping = _Shaped(inverts=self._divides and level == LEVELS[1])
            for stack in stacks:
                sources = [_with_leaf(pattern, raw) for pattern in stack.source_patterns]
                ours.append(
                    loading.WeightConverter(sources, stack.target_patterns[0] + level, [shaping, *stack.operations])
                )
                ours[-1].scope_prefix, ours[-1].base_model_prefix = stack.scope_prefix, stack.base_model_prefix
            ours.append(loading.WeightConverter(f"_{raw}", level, [shaping]))
        return [*ours, *conversions, _Renaming(self._names)]


def _is_stack(converter: Any) -> bool:
    """Whether it stacks one matrix an expert, and perhaps joins such stacks row after row."""
    steps = converter.operations
    in_order = [type(step) for step in steps] in _STACKS and [step.dim for step in steps] == [0, 1][: len(steps)]
    return in_order and all(pattern.rstrip("$").endswith("weight") for pattern in converter.source_patterns)


def _with_leaf(name: str, leaf: str) -> str:
    return name.rstrip("$").removesuffix("weight") + leaf


def _expect_every_expert(target: str, experts: int, parts: dict[Any, list[Stored]], patterns: list[str]) -> None:
    for pattern in patterns:
        if not (tensors := parts.get(pattern)):
            raise ModelError(f"the checkpoint has no {pattern} for {target}")
        before, after = re.split(r"\.\d+\.(?!.*\.\d+\.)", weight_name(tensors[0].name))
        wanted, names = (
            [f"{before}.{number}.{after}" for number in range(experts)],
            {weight_name(t.name) for t in tensors},
        )
        if missing := [name for name in wanted if name not in names]:
            raise ModelError(f"the checkpoint lacks {missing[0]}")
        if len(tensors) > experts:
            raise ModelError(
                f"the checkpoint has {len(tensors)} of {before}.*.{after}, and the config {experts} experts"
            )


def _packing(weight: StoredWeight, parts: int) -> Packing:
    assert weight.codes.dtype is not None and weight.scales.dtype is not None
    recipe = weight.recipe
    return Packing(recipe.format, recipe.products, weight.codes.dtype, weight.scales.dtype, recipe.has_factor, parts)


class _Renaming(loading.WeightRenaming):
    """By a table, since a large model has a hundred thousand scales."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__("scales", "scales")
        self.names = names

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.names.get(source_key, source_key), None


class _Shaped(loading.ConversionOps):
    """Gives scales the last axes of size 1 that a file may leave out."""

    def __init__(self, inverts: bool) -> None:
        self.inverts = inverts

    def convert(self, tensors: dict[str, list[Tensor]], target_patterns: list[str], **context: Any) -> dict[str, Any]:
        wanted = context["model"].get_parameter_or_buffer(context["full_layer_name"])
        alone = target_patterns[0] in LEVELS

        def shaped(tensor: Tensor) -> Tensor:
            tensor = tensor.reshape(*tensor.shape, *[1] * ((wanted.ndim if alone else 2) - tensor.ndim)).to(
                wanted.dtype
            )
            return torch.reciprocal(tensor) if self.inverts else tensor

        done = {pattern: [shaped(tensor) for tensor in each] for pattern, each in tensors.items()}
        return {target_patterns[0]: next(iter(done.values()))} if alone else done

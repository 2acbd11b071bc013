"""Compiles a decoder layer by layer, so that all layers of one kind share their graphs.

Dynamo takes a module's weights as inputs, and guards only on what the code looks at. What tells two layers apart is
the number under which they use the cache. So each gets a view that holds its own pools alone, and ignores that number.
"""

import contextlib
import copy
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, fx, nn

from ...driver.backend import Backend
from ...driver.collector import collecting_seldom
from ...ir.torch_internals import mark_varying, original_module, trace_again, tracing_without_cache, tree_leaves
from ...kernels.triton_internals import hash_triton_meanwhile
from ...runtime.batch import Batch
from ...runtime.builders import StepMetadata
from ...runtime.step import INDEXER, GroupedCache, Step
from ..hf import CACHE_KEYWORD, without_recording
from .patches import replaced

# Four classes of sizes for each kind of layer. A layer that does look at its number is a kind of its own.
_MOST_GRAPHS = 256
# Of an argument: its position or its keyword.
Place = int | str


def layers_of(decoder: nn.Module) -> dict[nn.Module, frozenset[int]]:
    """The items of the outermost lists of modules that use the cache, with the numbers under which they do."""
    found: dict[nn.Module, frozenset[int]] = {}
    for child in decoder.children():
        if isinstance(decoder, nn.ModuleList):
            numbers = frozenset(each.layer_idx for each in child.modules() if hasattr(each, "layer_idx"))
            found |= {original_module(child): numbers} if numbers else {}
        else:
            found |= layers_of(child)
    return found


class OwnPoolsStep(Step):
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return super().update(key_states, value_states, 0)

    def update_indexer(self, indexer_key_states: Tensor, layer_idx: int) -> Tensor:
        return self._exchange(INDEXER, 0, 0, [indexer_key_states], None)[0]


def _view_for(cache: GroupedCache, numbers: frozenset[int]) -> tuple[type[Step], GroupedCache]:
    if len(numbers) > 1:
        return Step, GroupedCache(cache.layout, cache.groups, 0)
    groups = {name: copy.copy(group) for name, group in cache.groups.items()}
    (number,) = numbers
    for group in groups.values():
        group.pools = {0: group.pools[number]} if number in group.pools else {}
        group.writes_by_op = True
    return OwnPoolsStep, GroupedCache(cache.layout, groups, 0)


def _run_layer(
    forward: Callable[..., Any], kind: type[Step], view: GroupedCache, batch: Batch, metadata: StepMetadata,
    given: dict[Place, Any], masks: tuple[Place, ...], caches: tuple[Place, ...], per_token: tuple[Place, ...],
) -> Any:  # fmt: skip
    # Dynamo gives each size a symbol of its own. Comparing them tells the passes which are equal.
    for name, group in view.groups.items():
        reads = metadata.reads[name]
        if not (
            reads.block_table.shape == batch.block_table.shape
            and reads.key_end.shape == metadata.slots[name].shape == batch.positions.shape
            and all(pools[0].shape[0] == pools[-1].shape[0] for pools in group.pools.values())
        ):
            raise ValueError("the step's metadata does not fit its batch or its pools")
    if any(given[name].shape[:2] != batch.positions.shape for name in per_token):
        raise ValueError("the layer's inputs do not fit the step")
    # Made here, the mask is in the graph, where the passes turn it into bounds.
    step = kind(view, batch, metadata=metadata)
    given = {**given, **{name: step.attention_mask() for name in masks}, **{name: step for name in caches}}
    named = {name: each for name, each in given.items() if isinstance(name, str)}
    return without_recording(forward, *[given[place] for place in range(len(given) - len(named))], **named)


class _ShowingProgress(Backend):
    def __call__(self, module: fx.GraphModule, inputs: list[Any], **settings: Any) -> Callable[..., Any]:
        about = "latentc is compiling a kind of layer for these sizes, which it does once"
        with transformers.utils.logging.tqdm(total=1, desc=about, bar_format="{desc}...", leave=False):
            return super().__call__(module, inputs, **settings)


class CompiledLayers:
    """Runs a decoder's own `forward` on a step. The few lines around its layers stay eager."""

    def __init__(self, options: dict[str, Any] | None) -> None:
        # A code object of its own keeps one model's graphs from counting towards another's limit.
        self._code = _run_layer.__code__.replace()
        own = types.FunctionType(self._code, _run_layer.__globals__)
        self._compiled = torch.compile(own, backend=_ShowingProgress(), options=options)

    def bind(self, decoder: nn.Module, forward: Callable[..., Any], cache: GroupedCache) -> Callable[..., Any]:
        trace_again(self._code)
        if cache.layout.device.type == "cuda":
            hash_triton_meanwhile()
        views = {layer: _view_for(cache, numbers) for layer, numbers in layers_of(decoder).items()}
        return functools.partial(self._run, decoder, forward, views)

    def _run(
        self, decoder: Any, forward: Callable[..., Any], views: dict[Any, Any], step: Step, **arguments: Any
    ) -> Any:
        # The decoder passes a ready mask on as it is. This one stands for the real one, and fails if it is used.
        mask = step.position_ids.new_empty((0,) * 4, dtype=step.layout.dtype)
        ready = dict.fromkeys(step.layout.counted_masks, mask) if step.layout.counted_masks else mask
        _mark_step(step)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS))  # type: ignore[attr-defined]
            stack.enter_context(tracing_without_cache())
            stack.enter_context(collecting_seldom())
            if decoder.config._attn_implementation not in ("sdpa", "eager"):
                # The passes cannot see into another library's attention, and it takes other masks.
                plain = "sdpa" if decoder._supports_sdpa else "eager"
                stack.enter_context(replaced(decoder.config, "_attn_implementation_internal", plain))
            for layer, view in views.items():
                stack.enter_context(replaced(layer, "forward", self._stand_in(layer.forward, view, step, mask)))
            return forward(**arguments, attention_mask=ready, **{CACHE_KEYWORD: step})

    def _stand_in(self, forward: Any, view: Any, step: Step, mask: Tensor) -> Callable[..., Any]:
        thread = threading.get_ident()

        def call(*args: Any, **named: Any) -> Any:
            if threading.get_ident() != thread:
                return forward(*args, **named)
            given: dict[Place, Any] = dict([*enumerate(args), *named.items()])
            masks, caches = (tuple(name for name in given if given[name] is each) for each in (mask, step))
            # Hidden states are recorded around the layer, and asking for them should not compile it again.
            given = {name: given[name] for name in given if name not in (*masks, *caches, "output_hidden_states")}
            sizes, metadata = step.position_ids.shape, StepMetadata(step.reads, step.slots)
            for tensor in _tensors_in(given):
                mark_varying(tensor, *_places_of(sizes, tensor.shape))
            per_token = tuple(name for name, each in given.items() if getattr(each, "shape", ())[:2] == sizes)
            try:
                return self._compiled(forward, *view, step.batch, metadata, given, masks, caches, per_token)
            except BaseException:
                trace_again(self._code)
                raise

        return call


def _tensors_in(tree: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def _places_of(sizes: torch.Size, shape: torch.Size) -> tuple[int, ...]:
    """The dimensions that are the step's rows and tokens."""
    return next(((first, first + 1) for first in range(len(shape) - 1) if shape[first : first + 2] == sizes), ())


def _mark_step(step: Step) -> None:
    for tensor in _tensors_in([vars(step.batch), step.reads, step.slots]):
        mark_varying(tensor, *range(tensor.ndim))
    for group in step.groups.values():
        for pool in group.buffers():
            mark_varying(pool, 0)

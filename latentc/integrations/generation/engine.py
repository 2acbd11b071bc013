"""What a model keeps from one `generate` to the next: its pool, its compiled layers and its captured steps."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from ...driver.backend import DeclinedWarning
from ...ir.torch_internals import tree_flatten, tree_unflatten
from ...runtime.capture import MOST_TOKENS
from ...runtime.growing_cache import GrowingCache
from ...runtime.replay import Replay
from ...runtime.step import Step
from . import obstacles
from .fingerprint import fingerprint
from .layers import CompiledLayers

Counts = Mapping[Hashable, int]
_MOST_REPLAYS = 32
# A captured prompt is padded to a multiple of this, which costs little while reading the weights takes all its time.
_PROMPT_STRIDE = 32
CAPTURING_DEVICES = ("cuda",)


class DecoderCall:
    """The decoder as a function of tensors `[rows, tokens, ...]`, whose results are such tensors too."""

    def __init__(self, decode: Callable[..., Any], names: tuple[str, ...], settings: dict[str, Any]) -> None:
        self._decode, self._names, self._settings = decode, names, settings

    def __call__(self, step: Step, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self._names, inputs, strict=True))
        if given["position_ids"].ndim == 3:
            given["position_ids"] = given["position_ids"].movedim(-1, 0).contiguous()
        leaves, self._tree = tree_flatten(self._decode(step, **given, **self._settings))
        self._kinds = [type(leaf) for leaf in leaves]
        return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))

    def outputs(self, results: tuple[Tensor, ...], cache: transformers.Cache) -> Any:
        """As the decoder returns them."""
        tensors = iter(results)
        leaves = [next(tensors) if issubclass(k, Tensor) else cache if k is Step else None for k in self._kinds]
        return tree_unflatten(leaves, self._tree)


class Engine:
    def __init__(self, options: dict[str, Any] | None) -> None:
        self.options, self._layers = options, CompiledLayers(options)
        self._cache: GrowingCache | None = None
        self._replays: dict[Hashable, tuple[Replay, DecoderCall]] = {}
        self._prompt_shapes: set[tuple[int, int]] = set()
        self._decode: Callable[..., Any] | None = None
        self._model_state: list[Any] = []
        self._obstacle: str | None = None
        self.unpaged: str | None = None  # why the model that was last examined needs a static cache
        self._captured_after_moves, self._can_capture = 0, True

    def examine(self, decoder: Any) -> str | None:
        """Before each `generate`: forgets what a change to the model has outdated, and says why it cannot be paged."""
        if (state := fingerprint(decoder)) != self._model_state:
            self.release()
            self.unpaged = obstacles.unpaged_part(decoder)
            self._obstacle = obstacles.in_model(decoder, self.unpaged)
            self._model_state, self._can_capture = state, True
        return self._obstacle or obstacles.in_process()

    def start(self, decoder: Any, forward: Callable[..., Any]) -> GrowingCache:
        """Readies an empty cache for one `generate`."""
        if self._cache is None:
            self._cache = GrowingCache(decoder.config, decoder.dtype, decoder.device)
        self._cache.reset()
        self._decode = self._decode or self._layers.bind(decoder, forward, self._cache)
        return self._cache

    def release(self) -> None:
        """Frees the memory at once, even if a traceback still holds the cache."""
        self._replays.clear()
        for group in self._cache.groups.values() if self._cache is not None else ():
            for pools in group.pools.values():
                pools.clear()
        self._cache = self._decode = None

    def call(self, names: tuple[str, ...], settings: dict[str, Any]) -> DecoderCall:
        assert self._decode is not None
        return DecoderCall(self._decode, names, settings)

    def prompt_replay(self, inputs: dict[str, Tensor], settings: dict[str, Any]) -> tuple[Replay, DecoderCall] | None:
        """For a prompt so short that the host would take longer than the card, once its like has come before."""
        assert self._cache is not None
        rows, tokens = inputs["position_ids"].shape[:2]
        shape = rows, 1 if tokens == 1 else -(-tokens // _PROMPT_STRIDE) * _PROMPT_STRIDE
        if self._cache.layout.device.type not in CAPTURING_DEVICES or rows * shape[1] > MOST_TOKENS:
            return None
        is_known = shape in self._prompt_shapes
        self._prompt_shapes.add(shape)
        return self.replay(inputs, settings, shape) if is_known else None

    def replay(
        self, inputs: dict[str, Tensor], settings: dict[str, Any], shape: tuple[int, int]
    ) -> tuple[Replay, DecoderCall] | None:
        """The captured call for up to these rows and tokens, unless the model cannot be captured."""
        assert self._cache is not None
        if self._captured_after_moves != self._cache.moves:
            self._replays, self._captured_after_moves = {}, self._cache.moves
        if not self._can_capture:
            return None
        device = self._cache.layout.device.type
        key = (
            shape, *((name, each.shape[2:], each.dtype) for name, each in inputs.items()), repr(settings),
            self._cache.allocator.max_length, torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            torch.get_float32_matmul_precision(),
        )  # fmt: skip
        found = self._replays.pop(key, None) or self._capture(self._cache, inputs, settings, shape)
        if found is not None:
            self._replays[key] = found
        if len(self._replays) > _MOST_REPLAYS:
            del self._replays[next(iter(self._replays))]
        return found

    def _capture(
        self, cache: GrowingCache, inputs: dict[str, Tensor], settings: dict[str, Any], shape: tuple[int, int]
    ) -> tuple[Replay, DecoderCall] | None:
        call = self.call(tuple(inputs), settings)
        padding = [torch.zeros_like(each[0, 0]) for each in inputs.values()]
        try:
            return Replay(cache, call, [shape], inputs=padding, backend=None), call
        except RuntimeError as error:
            if "captur" not in str(error):
                raise
            self._can_capture = False
            reason = str(error).splitlines()[0]
            warnings.warn(
                f"latentc cannot capture this model's steps, so they are slower: {reason}", DeclinedWarning, 2
            )
            return None

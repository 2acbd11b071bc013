"""Stands in for the decoder's `forward` while transformers runs its own loop."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hf import CACHE_KEYWORD
from . import obstacles
from .engine import Engine
from .paged_batch import PagedBatch
from .patches import replaced, without_users_compile

# `generate` takes these for stop strings and drafts, and hands on to the model those that its loop has no use for.
_FOR_THE_LOOP = ("tokenizer", "assistant_tokenizer", "assistant_model")


class PagedDecoder:
    def __init__(self, decoder: Any, engine: Engine, prompt_mask: Any, is_calling: Callable[[], bool]) -> None:
        self._decoder, self._engine, self._is_calling = decoder, engine, is_calling
        self._prompt_length = prompt_mask.shape[-1] if isinstance(prompt_mask, Tensor) else 0
        self._cache: Any = None
        self._earlier_layers: list[Any] = []
        self._batch: PagedBatch | None = None
        self._has_started = False

    @contextlib.contextmanager
    def installed(self, model: Any, fills_cache: bool) -> Iterator[None]:
        """If the block raises, the cache that it was given is as it was."""
        drafter = model._get_candidate_generator

        def with_compiled_drafts(*args: Any, **kwargs: Any) -> Any:
            generator = drafter(*args, **kwargs)
            if self._is_calling():
                for layer in getattr(getattr(generator, "mtp_model", None), "layers", ()):
                    layer.compile(backend="latentc", dynamic=True, options=self._engine.options)
            return generator

        with without_users_compile(model):
            self._forward = self._decoder.forward
            with (
                # Told so, `generate` looks for the end of a sequence one step late, and never waits for the device.
                replaced(model, "_valid_auto_compile_criteria", lambda *_: self._is_calling()),
                replaced(model, "get_compiled_call", lambda _: model.__call__),
                replaced(model, "_get_candidate_generator", with_compiled_drafts),
                replaced(self._decoder, "forward", self._stand_in),
            ):
                try:
                    yield
                    if fills_cache:
                        self._leave_the_pages()
                finally:
                    if self._batch is not None:
                        self._cache.layers = self._earlier_layers

    def _leave_the_pages(self) -> None:
        if self._batch is not None:
            self._cache.layers, self._batch = self._batch.write_out(self._decoder.config), None

    def _stand_in(self, *args: Any, **given: Any) -> Any:
        if args:
            given |= zip([*inspect.signature(type(self._decoder).forward).parameters][1:], args, strict=False)
        # A logits processor, a draft by early exit or another thread may call the model too, with a cache of its own.
        is_ours = not self._has_started or (self._batch is not None and given.get(CACHE_KEYWORD) is self._cache)
        if not (is_ours and self._is_calling()):
            return self._forward(**given)
        # Otherwise the pools could not be written outside inference mode, and each mode would have its own graphs.
        with torch.inference_mode(False), torch.no_grad():
            outputs = self._run(given)
        return self._forward(**given) if outputs is None else outputs

    def _run(self, given: dict[str, Any]) -> Any:
        settings = {name: each for name, each in given.items() if name not in _FOR_THE_LOOP}
        cache, mask = settings.pop(CACHE_KEYWORD, None), settings.pop("attention_mask", None)
        inputs = {name: each for name in obstacles.PER_TOKEN if (each := settings.pop(name, None)) is not None}
        is_first, self._has_started = not self._has_started, True
        if reason := obstacles.in_cache(cache):
            return self._decline(reason)
        (rows, tokens), past = next(iter(inputs.values())).shape[:2], cache.get_seq_length()
        reason = obstacles.in_settings(settings, self._decoder.config) or obstacles.in_mask(mask, (rows, past + tokens))
        if reason or not rows * tokens:
            return self._decline(reason or "it has no token beyond those in its cache")
        # What follows the prompt is never padding, so a step need not wait for its mask.
        is_read = mask is not None and (is_first or past < self._prompt_length)
        real = mask.bool().cpu().numpy() if is_read else np.ones((rows, past * is_first + tokens), bool)
        if self._batch is None:
            self._batch = self._adopt(cache, real[:, :past])
        inputs["position_ids"] = _positions(inputs.get("position_ids"), rows, past, tokens, self._decoder.device)
        return self._batch.run(inputs, real[:, -tokens:], settings, cache)

    def _adopt(self, cache: Any, real: np.ndarray) -> PagedBatch:
        if real.size and len(cache.layers[0].keys) != len(real):
            raise ValueError(f"the batch has {len(real)} rows, but the cache holds {len(cache.layers[0].keys)}")
        pages = self._engine.start(self._decoder, self._forward)
        batch = PagedBatch(self._engine, pages, len(real), obstacles.rope_follows_length(self._decoder.config))
        batch.read_in(cache.layers, real)
        self._cache, self._earlier_layers, cache.layers = cache, cache.layers, [batch]
        return batch

    def _decline(self, reason: str) -> None:
        self._leave_the_pages()
        obstacles.warn(reason)


def _positions(given: Tensor | None, rows: int, past: int, tokens: int, device: torch.device) -> Tensor:
    """As `[rows, tokens]`, or `[rows, tokens, axes]` for a model that has several."""
    given = torch.arange(past, past + tokens, device=device)[None] if given is None else given
    return given.expand(rows, tokens) if given.ndim == 2 else given.expand(-1, rows, tokens).movedim(0, -1)

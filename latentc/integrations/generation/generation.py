"""One call of `generate`. transformers runs its own loop, and this stands in for the decoder's `forward`."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...driver.backend import DeclinedWarning
from ..hf import CACHE_KEYWORD
from . import obstacles, static_steps
from .engine import Engine
from .paged_batch import PagedBatch
from .patches import replaced


class Generation:
    def __init__(self, model: Any, engine: Engine, arguments: dict[str, Any]) -> None:
        self._model, self._decoder, self._engine = model, model.get_decoder(), engine
        self._forward, self._thread = self._decoder.forward, threading.get_ident()
        self._prompt_mask = arguments.get("attention_mask")
        prompts = (arguments.get(name) for name in ("inputs", "input_ids", "inputs_embeds", "attention_mask"))
        self._prompt_length = max((each.shape[1] for each in prompts if isinstance(each, Tensor)), default=0)
        in_model, in_layers = engine.examine(self._decoder), obstacles.in_layers(self._decoder)
        self._obstacle, self._needs_static_cache = in_model or in_layers, bool(in_layers and not in_model)
        self._cache: Any = None
        self._earlier_layers: list[Any] = []
        self._batch: PagedBatch | None = None
        self._has_started = self._is_compiled_by_transformers = False
        self.is_paused = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """If the block raises, the cache that it was given is as it was."""
        model, compiled_call = self._model, self._model.get_compiled_call
        may_compile, drafter = model._valid_auto_compile_criteria, model._get_candidate_generator

        def is_compiled(model_kwargs: dict[str, Any], config: Any) -> bool:
            # Told so, `generate` looks for the end of a sequence one step late, and never waits for the device.
            if not (self._obstacle or obstacles.in_cache(model_kwargs.get(CACHE_KEYWORD))):
                return not self.is_paused
            self._is_compiled_by_transformers = may_compile(model_kwargs, config)
            return self._is_compiled_by_transformers

        def get_compiled_call(config: Any) -> Callable[..., Any]:
            if not self._is_compiled_by_transformers:
                return model.__call__
            standing_in.close()
            return compiled_call(config or static_steps.compile_config(self._engine.options))

        def with_compiled_drafts(*args: Any, **kwargs: Any) -> Any:
            generator = drafter(*args, **kwargs)
            for layer in getattr(getattr(generator, "mtp_model", None), "layers", ()):
                layer.compile(backend="latentc", dynamic=True)
            return generator

        with (
            contextlib.ExitStack() as standing_in,
            replaced(model, "_valid_auto_compile_criteria", is_compiled),
            replaced(model, "get_compiled_call", get_compiled_call),
            replaced(model, "_get_candidate_generator", with_compiled_drafts),
            static_steps.chosen(model, self._engine.options) if self._needs_static_cache else contextlib.nullcontext(),
        ):
            standing_in.enter_context(replaced(self._decoder, "forward", self._stand_in))
            try:
                yield
            finally:
                if self._batch is not None:
                    self._cache.layers = self._earlier_layers

    def hand_back(self, *seen_by_the_caller: Any) -> None:
        """Fills the cache if anyone can look at it."""
        if any(each is self._cache for each in seen_by_the_caller):
            self._leave_the_pages()

    def _leave_the_pages(self) -> None:
        if self._batch is not None:
            self._cache.layers, self._batch = self._batch.write_out(self._decoder.config), None

    def _stand_in(self, *args: Any, **given: Any) -> Any:
        if args:
            given |= zip(inspect.signature(self._forward).parameters, args, strict=False)
        # A logits processor, a draft by early exit or another thread may call the model too, with a cache of its own.
        is_ours = not self._has_started or (self._batch is not None and given.get(CACHE_KEYWORD) is self._cache)
        if self.is_paused or threading.get_ident() != self._thread or not is_ours:
            return self._forward(**given)
        # Otherwise the pools could not be written outside inference mode, and each mode would have its own graphs.
        with torch.inference_mode(False), torch.no_grad():
            outputs = self._run(dict(given))
        return self._forward(**given) if outputs is None else outputs

    def _run(self, settings: dict[str, Any]) -> Any:
        cache, mask = settings.pop(CACHE_KEYWORD, None), settings.pop("attention_mask", None)
        inputs = {name: each for name in obstacles.PER_TOKEN if (each := settings.pop(name, None)) is not None}
        is_first, self._has_started = not self._has_started, True
        if reason := self._obstacle or obstacles.in_cache(cache):
            return self._decline(reason)
        (rows, tokens), past = next(iter(inputs.values())).shape[:2], cache.get_seq_length()
        reason = obstacles.in_settings(settings, self._decoder.config) or obstacles.in_mask(mask, (rows, past + tokens))
        if is_first and not reason:
            reason = obstacles.in_prompt(mask if self._prompt_mask is None else self._prompt_mask)
        if reason or not tokens:
            return self._decline(reason or "its cache already holds the whole prompt")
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
        if not self._is_compiled_by_transformers:
            warnings.warn(f"latentc leaves this call of generate uncompiled: {reason}", DeclinedWarning, stacklevel=2)


def _positions(given: Tensor | None, rows: int, past: int, tokens: int, device: torch.device) -> Tensor:
    """As `[rows, tokens]`, or `[rows, tokens, axes]` for a model that has several."""
    given = torch.arange(past, past + tokens, device=device)[None] if given is None else given
    return given.expand(rows, tokens) if given.ndim == 2 else given.expand(-1, rows, tokens).movedim(0, -1)

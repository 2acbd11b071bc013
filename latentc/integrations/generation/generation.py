"""One call of `generate`. Its path is chosen where transformers makes the cache, as all options are settled by then."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from ...ir.torch_internals import original_module
from ..hf import CACHE_KEYWORD
from . import obstacles, static_steps
from .engine import Engine
from .paged_decoder import PagedDecoder
from .patches import replaced


class Generation:
    def __init__(self, model: Any, engine: Engine, has_custom_loop: bool) -> None:
        self._model, self._engine, self._has_custom_loop = model, engine, has_custom_loop
        self._prepare_cache, self._thread = model._prepare_cache_for_generation, threading.get_ident()
        self._path = contextlib.ExitStack()
        self._has_chosen = self._is_paused = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with replaced(self._model, "_prepare_cache_for_generation", self._choose_path), self._path:
            yield
        if not self._has_chosen:
            obstacles.warn(obstacles.CUSTOM_LOOP)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Around a call within this one, as when the model drafts for itself. The pool is in use."""
        return replaced(self, "_is_paused", True)

    def _is_calling(self) -> bool:
        return not self._is_paused and threading.get_ident() == self._thread

    def _choose_path(self, config: Any, model_kwargs: dict[str, Any], mode: Any, batch_size: int, length: int) -> Any:
        if not self._is_calling():
            return self._prepare_cache(config, model_kwargs, mode, batch_size, length)
        # A model's own `generate` may run several of transformers' loops.
        self._path.close()
        self._has_chosen = True
        model, options, mask = self._model, self._engine.options, model_kwargs.get("attention_mask")
        decoder = original_module(model.get_decoder())
        is_seen = model_kwargs.get(CACHE_KEYWORD) is not None or bool(config.return_dict_in_generate)
        reason = obstacles.in_loop(config, mode, self._has_custom_loop) or self._engine.examine(decoder)
        reason = reason or obstacles.in_adapter(model, self._engine.unpaged)
        if not reason and (reason := obstacles.in_layers(self._engine.unpaged)) and not is_seen:
            length = static_steps.ask_for_cache(config, mode, length, options)
        prepared = self._prepare_cache(config, model_kwargs, mode, batch_size, length)
        reason = reason or obstacles.in_cache(model_kwargs.get(CACHE_KEYWORD)) or obstacles.in_prompt(mask)
        if not reason:
            paged = PagedDecoder(decoder, self._engine, mask, self._is_calling)
            self._path.enter_context(paged.installed(model, fills_cache=is_seen))
        elif not self._has_custom_loop and static_steps.are_compiled(model, config, model_kwargs, mode):
            self._path.enter_context(static_steps.compiling(model, options))
        else:
            obstacles.warn(reason)
        return prepared

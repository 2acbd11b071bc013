"""`latentc.optimize`."""

import threading
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import transformers

from ...driver.options import Options
from ...ir.torch_internals import original_module
from ..checkpoints.takeover import take_over_fp8
from .engine import Engine
from .generation import Generation

Model = TypeVar("Model")
# transformers caches what it has learnt of the machine. Dynamo warns of each such function, to no purpose.
_CACHED_BY_TRANSFORMERS = r"(?s)Dynamo detected a call to a `functools\.lru_cache`.*[/\\]transformers[/\\](?!models)"


def optimize(model: Model, options: Mapping[str, Any] | None = None) -> Model:
    """Returns the same model, whose `generate` now takes the fastest path. `options` are the backend's."""
    inner = original_module(model.get_base_model() if hasattr(model, "get_base_model") else model)
    if not isinstance(inner, transformers.GenerationMixin) or inner.config.is_encoder_decoder:
        raise TypeError(f"latentc.optimize takes a transformers decoder that can generate, not {type(inner).__name__}")
    if Options.parse(None, options).inductor_settings().get("triton.cudagraphs"):
        raise ValueError("latentc.optimize captures whole steps itself; leave CUDA graphs out of its options")
    take_over_fp8(inner)
    warnings.filterwarnings("ignore", _CACHED_BY_TRANSFORMERS)
    settings, earlier = None if options is None else dict(options), vars(inner).get("generate")
    if isinstance(earlier, OptimizedGenerate):
        earlier.reset(settings)
    else:
        inner.generate = OptimizedGenerate(inner, settings, earlier)
    return model


class OptimizedGenerate:
    """An object rather than a closure, so that a copy of the model gets a `generate` of its own."""

    def __init__(self, model: Any, options: dict[str, Any] | None, earlier: Any) -> None:
        self._model, self._options, self._earlier = model, options, earlier
        self._engine, self._lock = Engine(options), threading.RLock()
        self._running: Generation | None = None

    def __reduce__(self) -> Any:
        return type(self), (None, self._options, None), {"_model": self._model, "_earlier": self._earlier}

    @property
    def __wrapped__(self) -> Any:
        return self._earlier or type(self._model).generate.__get__(self._model)

    def reset(self, options: dict[str, Any] | None) -> None:
        with self._lock:
            self._engine.release()
            if options != self._options:
                self._engine, self._options = Engine(options), options

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if self._running is not None:
                with self._running.paused():
                    return self.__wrapped__(*args, **kwargs)
            self._running = Generation(self._model, self._engine, kwargs.get("custom_generate") is not None)
            try:
                with self._running.installed():
                    return self.__wrapped__(*args, **kwargs)
            except torch.OutOfMemoryError as error:
                self._engine.release()
                raise torch.OutOfMemoryError(
                    "generate ran out of memory. latentc has freed its cache, and the model is as it was: "
                    f"try fewer or shorter sequences. {error}"
                ) from None
            finally:
                self._running = None

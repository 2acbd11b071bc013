"""The `torch.compile` backend."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from importlib import metadata
from typing import Any

from torch import fx

from ..inspection.comparison import ComparedGraph
from ..inspection.misses import Cut
from ..inspection.report import Report, publish
from ..ir import torch_internals as internals
from ..lowering.prebuild import building_kernels
from ..passes import Declined
from ..passes.graph import Decline
from ..runtime.capture import CapturedStep, capturing_on
from ..runtime.growing_step import GrowingStep
from .collector import collecting_seldom
from .growing_steps import HeldStep, hold_caches
from .host_integers import move_integers
from .inductor import compile_graph
from .new_caches import marking_static, new_cache_results
from .options import Options
from .plain_steps import plain_step
from .rewrite import rewrite

NAME = "latentc"
_STRICT_ABOUT = ("attention", "indexer", "selection", "graph", "up-projection", "cache")


class DeclinedWarning(UserWarning):
    """Part of a model was left to Inductor. The result is right, but slower than it could be."""


class DeclinedError(RuntimeError):
    """The same, under the `strict` option."""


_warned: set[Hashable] = set()


class Backend:
    __name__ = NAME

    @internals.sparing_other_threads()
    @collecting_seldom()
    def __call__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        parsed = Options.parse(mode, options)
        report = rewrite(module, parsed)
        if parsed.strict and any(parsed.strict == "all" or each.what in _STRICT_ABOUT for each in report.declined):
            raise DeclinedError(_describe(Counter(report.declined)))
        is_compared = isinstance(module.forward, ComparedGraph)
        compiled = module.forward if is_compared else _compile(module, inputs, parsed, report)
        # Only now: Inductor may send Dynamo back to trace the same frame again.
        publish(report)
        _warn_once(report)
        return compiled

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        _warned.clear()
        internals.forget_exceeded_limits()
        internals.reset_inductor()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Backend":
        # Dynamo recompiles for a backend that is not equal to the last, and transformers copies it.
        return self


def _compile(module: fx.GraphModule, inputs: list[Any], parsed: Options, report: Report) -> Callable[..., Any]:
    settings = parsed.inductor_settings()
    new_caches = new_cache_results(module.graph) if settings.get("triton.cudagraphs") and report.rewrites else []
    if new_caches:
        # The next replay would overwrite a cache that lay in a CUDA graph's memory.
        settings["triton.cudagraphs"] = False
    # Checks, references and the interpreter read values on the host, which a CUDA graph cannot capture.
    is_on_card = not any(parsed.check or op.runs_on != "triton" for op in report.rewrites)
    if not is_on_card:
        settings["triton.cudagraphs"] = False
    # Whoever sets one of Inductor's own options for CUDA graphs gets Inductor's.
    may_capture = report.rewrites and is_on_card and not any("cudagraph" in name for name in parsed.inductor)
    step = plain_step(module.graph) if may_capture and settings.get("triton.cudagraphs") else None
    uncaptured = settings | {"triton.cudagraphs": False}
    with building_kernels(module.graph) if report.rewrites else contextlib.nullcontext():
        if step:
            arithmetic = move_integers(module, step.device)
            return CapturedStep(compile_graph(module, inputs, uncaptured, step.device), step, arithmetic)
        if may_capture and (held := _held_step(module, inputs, parsed, report)):
            compiled = compile_graph(held.module, held.inputs, uncaptured, held.growth.step.device)
            return GrowingStep(compiled, held.growth)
        compiled = compile_graph(module, inputs, settings, capturing_on.get())
    return marking_static(compiled, new_caches) if new_caches else compiled


def _held_step(module: fx.GraphModule, inputs: list[Any], parsed: Options, report: Report) -> HeldStep | None:
    try:
        return None if "no-cudagraphs" in (parsed.mode or "") else hold_caches(module, inputs, parsed.disable)
    except Decline as reason:
        report.notes.append(f"this step on a growing cache is not captured, because {reason}; latentc.optimize can")
        return None


def _warn_once(report: Report) -> None:
    counts = Counter(report.declined)
    news = Counter({declined: count for declined, count in counts.items() if _subject(declined) not in _warned})
    if news:
        _warned.update(map(_subject, news))
        warnings.warn(_describe(news), DeclinedWarning, stacklevel=2)


def _subject(declined: Declined) -> Hashable:
    """One hook cuts a block at many lines, and each piece is a graph."""
    return (declined.what, declined.culprit) if isinstance(declined, Cut) else declined


def _describe(counts: Counter[Declined]) -> str:
    return "latentc left to Inductor: " + "; ".join(f"{count} x {declined}" for declined, count in counts.items())


backend = Backend()


def register() -> None:
    # An installed package is registered through its entry point, and torch refuses the same name twice.
    if not metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        internals.register_backend(backend, NAME)

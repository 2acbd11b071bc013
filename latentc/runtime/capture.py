"""Replays a compiled decode step as one CUDA graph, with less host work before the launch than Inductor does."""

import contextvars
import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..ir import torch_internals as internals
from ..lowering.dispatch import prefetching
from . import step_integers

T = TypeVar("T")
Work = Callable[[], None]
# One for each set of addresses, as when several caches take turns.
_MOST_GRAPHS = 16
# A step's scratch memory stays with its graphs, so a prefill is left to Inductor's, which share theirs.
MOST_TOKENS = 256
_CAPTURING = threading.Lock()
_deferred: contextvars.ContextVar[list[Work] | None] = contextvars.ContextVar("deferred", default=None)
# The card on which the caller will capture whatever is being compiled, if it will.
capturing_on: contextvars.ContextVar[torch.device | None] = contextvars.ContextVar("capturing_on", default=None)
# Ops without results that hand their work to `capture.defer`. They may take tensors that are on the host.
DEFERRING_OPS: set[Any] = set()


class PlainStep(NamedTuple):
    """The device, and the places of inputs by how a replay treats them."""

    device: torch.device
    fixed: list[int]  # read where they lie
    copied: list[int]  # the others
    on_host: list[int]
    written: list[int]
    counters: list[int]  # those of the written that are a single number, with memory of their own
    integers: list[int]  # Python's


def defer(work: Work) -> bool:
    """If a step is being captured, has the host do `work` after each of its launches. Returns whether one is."""
    deferred = _deferred.get()
    if deferred is not None:
        deferred.append(work)
    return deferred is not None


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    addresses: list[int | None]
    in_place: list[int]  # the inputs that must lie at those addresses
    counters: dict[int, Tensor]  # its own copies of the others that it writes
    results: Sequence[Any]
    host_work: list[Work]
    host_inputs: list[Tensor]  # held, so that their addresses cannot pass to tensors with other values


class CapturedStep:
    """The first call runs `compiled` as it is. Results are copies, which later calls leave alone."""

    def __init__(
        self, compiled: Callable[..., Sequence[Any]], step: PlainStep, arithmetic: step_integers.Arithmetic
    ) -> None:
        self._compiled, self._step, self._arithmetic = compiled, step, arithmetic
        self._operands: list[Tensor] = []
        self._buffers: dict[int, Tensor] | None = None
        self._graphs: deque[_Graph] = deque(maxlen=_MOST_GRAPHS)
        self._stream: int | None = None
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if torch.cuda.is_current_stream_capturing():
            return self._compiled(*inputs)
        with self._lock:
            stream = internals.current_stream(self._step.device)
            if stream != self._stream:
                # Every call uses the same buffers, so the work on the last stream must end first.
                torch.cuda.synchronize(self._step.device)
                self._stream = stream
            operands, numbers = self._arithmetic(*[inputs[place] for place in self._step.integers])
            if self._buffers is None:
                return self._warm_up(inputs, len(operands))
            for held, value in zip(self._operands, operands, strict=True):
                held.fill_(value)
            for place, buffer in self._buffers.items():
                buffer.copy_(inputs[place])
            captured = self._find(list(inputs)) or self._capture(inputs, self._buffers)
            _replay(captured, inputs)
            pairs = zip(captured.results, numbers, strict=True)
            results = [result.clone() if number is None else number for result, number in pairs]
            torch.autograd.graph.increment_version([inputs[place] for place in self._step.written])
            for work in captured.host_work:
                work()
            return results

    def _run(self, inputs: Sequence[Tensor], buffers: dict[int, Tensor]) -> Sequence[Tensor]:
        return self._compiled(*(buffers.get(place, given) for place, given in enumerate(inputs)))

    def _warm_up(self, inputs: Sequence[Tensor], operands: int) -> Sequence[Tensor]:
        with torch.inference_mode(False):
            buffers = {place: inputs[place].detach().clone() for place in self._step.copied}
            self._operands = [torch.zeros((), dtype=torch.int64, device=self._step.device) for _ in range(operands)]
        results = self._run(inputs, buffers)
        self._buffers = buffers
        return results

    def _find(self, inputs: list[Tensor]) -> _Graph | None:
        for captured in self._graphs:
            if internals.lie_at(inputs, captured.addresses, captured.in_place):
                return captured
        return None

    def _capture(self, inputs: Sequence[Any], buffers: dict[int, Tensor]) -> _Graph:
        # `generate` makes a cache for each call. Its tensors land where the last one's lay, but its counters seldom do.
        large = [place for place in self._step.fixed if place not in self._step.counters]
        recurs = any(internals.lie_at(list(inputs), captured.addresses, large) for captured in self._graphs)
        with torch.inference_mode(False):
            counters = {place: inputs[place].clone() for place in self._step.counters if recurs}
        pool = self._graphs[0].graph.pool() if self._graphs else None
        host_work: list[Work] = []
        collecting = _deferred.set(host_work)
        try:
            with step_integers.read_from(self._operands):
                call = functools.partial(self._run, inputs, buffers | counters)
                graph, results = record(call, self._step.device, pool, bool(pool))
        finally:
            _deferred.reset(collecting)
        addresses = [given.data_ptr() if isinstance(given, Tensor) else None for given in inputs]
        held = [inputs[place] for place in self._step.on_host]
        in_place = large if recurs else self._step.fixed
        self._graphs.appendleft(_Graph(graph, addresses, in_place, counters, results, host_work, held))
        return self._graphs[0]


def _replay(captured: _Graph, inputs: Sequence[Tensor]) -> None:
    if not captured.counters:
        return captured.graph.replay()
    given, own = [inputs[place] for place in captured.counters], list(captured.counters.values())
    internals.copy_each(own, given)
    captured.graph.replay()
    internals.copy_each(given, own)


def record(
    call: Callable[[], T], device: torch.device, pool: Any, reuses_pool: bool = False
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Captures `call` without running its kernels. Each replay fills the results that it returned."""
    graph = torch.cuda.CUDAGraph()
    with _CAPTURING, torch.cuda.device(device), internals.own_blas_workspace():
        if not reuses_pool:
            # No memory can be freed during a capture. Freeing it each time would move the next cache to new addresses.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        with torch.cuda.stream(_capture_stream(device)):
            graph.capture_begin(pool, "thread_local")
            try:
                with prefetching(device):
                    return graph, call()
            finally:
                graph.capture_end()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since a pool's memory is reused only on the stream that it was first taken on."""
    return torch.cuda.Stream(device)

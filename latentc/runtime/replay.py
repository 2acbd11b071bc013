"""Runs the steps of a `PagedCache` as captured CUDA graphs."""

import contextlib
import math
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .capture import capturing_on, record

if TYPE_CHECKING:
    from .paged_cache import PagedCache

Shape = tuple[int, int]
# The second run is the first that neither compiles nor tunes.
_WARM_UPS = 2


@dataclass
class _Captured:
    """Everything that a graph points to lives as long as this does."""

    function: Callable[..., Any]
    description: Tensor
    inputs: list[Tensor]
    padding: list[Tensor]  # one token's worth of each input
    graph: torch.cuda.CUDAGraph | None = None
    outputs: Any = None
    loaded: Shape = (0, 0)

    def load(self, inputs: Sequence[Tensor], rows: int, tokens: int) -> None:
        if rows < self.loaded[0] or tokens < self.loaded[1]:
            # An earlier call's inputs would show in this one's padding, and a bad one would fail it too.
            for buffer, padding in zip(self.inputs, self.padding, strict=True):
                buffer.copy_(padding)
        self.loaded = rows, tokens
        for buffer, given in zip(self.inputs, inputs, strict=True):
            target = buffer if buffer.shape == given.shape else buffer[:rows, :tokens]
            # Whoever passes pinned memory may reuse it at once, so only that copy has to wait.
            target.copy_(given, non_blocking=given.is_cuda or not given.is_pinned())

    def run(self) -> Any:
        if self.graph is None:
            return self.function(self.description, *self.inputs)
        self.graph.replay()
        return self.outputs


class Replay:
    """Compiles `function(step, *inputs)` and captures it for each of `shapes`, given as (rows, tokens a row).

    Each input is `[rows, tokens, ...]`, and `inputs` holds one token's worth of each; by default there is one, the
    token ids. The result is a tensor or a tuple of them, with a row for each request. The graph includes the
    builders, those of its draft steps too, so the host's work does not depend on the number of layers.
    `backend` and `options` go to `torch.compile`; without a backend the function is captured as it is.
    On a CPU the same buffers are used, and nothing is captured.
    """

    def __init__(
        self,
        cache: "PagedCache",
        function: Callable[..., Any],
        shapes: Iterable[Shape],
        *,
        inputs: Sequence[Tensor] | None = None,
        lookahead: int = 0,
        backend: Any = "latentc",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.cache, self.lookahead = cache, lookahead
        self._function, self._backend, self._options = function, backend, options
        self._templates = [torch.zeros((), dtype=torch.int64)] if inputs is None else list(inputs)
        shapes = sorted({(rows, tokens) for rows, tokens in shapes}, key=lambda shape: (math.prod(shape), shape))
        if not self._templates or lookahead < 0 or any(min(shape) < 1 for shape in shapes):
            raise ValueError("Replay needs at least one input, positive shapes, and a lookahead of 0 or more")
        self._device = cache.layout.device
        self._pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        # The largest goes first, so that the others reuse its scratch memory.
        captured = {shape: self._capture(shape) for shape in reversed(shapes)}
        self._captured = {shape: captured[shape] for shape in shapes}
        self._uncaptured = self._compile(dynamic=None)

    def __call__(self, counts: Mapping[Hashable, int], *inputs: Tensor) -> Any:
        """Runs `counts[request]` new tokens of each request, in the smallest shape that holds them.

        A batch that fits none, such as a long prefill, runs compiled but not captured. The results are copies,
        cut to the requests' rows. If the call fails, the requests keep their earlier lengths.
        """
        rows, tokens = len(counts), max(counts.values(), default=0)
        self._check(inputs, rows, tokens)
        shape = next((shape for shape in self._captured if rows <= shape[0] and tokens <= shape[1]), (rows, tokens))
        captured = self._captured.get(shape)
        out = None if captured is None else captured.description
        no_grad = torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext()
        with self.cache.reserving(counts, self.lookahead, shape, out) as description, no_grad:
            if captured is None:
                outputs = self._uncaptured(description, *(given.to(self._device) for given in inputs))
            else:
                captured.load(inputs, rows, tokens)
                outputs = captured.run()
            if isinstance(outputs, Tensor):
                return _copy_of(outputs, rows)
            return tuple(_copy_of(output, rows) for output in outputs)

    def _check(self, inputs: Sequence[Tensor], rows: int, tokens: int) -> None:
        if not rows:
            raise ValueError("a step needs at least one request")
        if len(inputs) != len(self._templates):
            raise ValueError(f"the function takes {len(self._templates)} inputs, but {len(inputs)} were given")
        for number, (given, template) in enumerate(zip(inputs, self._templates, strict=True)):
            if given.shape != (rows, tokens, *template.shape) or given.dtype != template.dtype:
                raise ValueError(
                    f"input {number} is {given.dtype} {list(given.shape)}; "
                    f"these counts need {template.dtype} {[rows, tokens, *template.shape]}"
                )

    def _compile(self, dynamic: bool | None) -> Callable[..., Any]:
        cache, function, lookahead = self.cache, self._function, self.lookahead

        def step(description: Tensor, *inputs: Tensor) -> Any:
            return function(cache.step_of(description, inputs[0].shape[1], lookahead), *inputs)

        if self._backend is None:
            return step
        # A code object for each shape keeps any number of them within Dynamo's recompilation limit.
        own = types.FunctionType(step.__code__.replace(), step.__globals__, closure=step.__closure__)
        options = None if self._options is None else dict(self._options)
        return torch.compile(own, backend=self._backend, options=options, dynamic=dynamic)

    @torch.no_grad()
    def _capture(self, shape: Shape) -> _Captured:
        """Every row is padding while it warms up and captures, so no cache changes."""
        padding = [given.to(self._device, copy=True) for given in self._templates]
        inputs = [given.expand(*shape, *given.shape).clone(memory_format=torch.contiguous_format) for given in padding]
        captured = _Captured(self._compile(dynamic=False), self.cache.reserve({}, 0, shape), inputs, padding)
        if self._pool is None:
            captured.run()
            return captured
        with torch.cuda.device(self._device), contextlib.ExitStack() as stack:
            stack.callback(capturing_on.reset, capturing_on.set(self._device))
            for _ in range(_WARM_UPS):
                captured.run()
        captured.graph, captured.outputs = record(captured.run, self._device, self._pool)
        return captured


def _copy_of(output: Tensor, rows: int) -> Tensor:
    return (output if output.shape[0] == rows else output[:rows]).clone()

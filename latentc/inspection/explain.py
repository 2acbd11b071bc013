"""Shows what the backend would do with one call, without compiling it."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..driver.options import Options
from ..driver.rewrite import rewrite
from .misses import without_repeated_cuts
from .report import Report, publish

# Graph breaks make the model's own functions count towards Dynamo's limit. Newer versions of torch can count apart.
_APART: dict[str, Any] = {
    name: True for name in inspect.signature(torch.compile).parameters if name == "isolate_recompiles"
}


class Explanation(Report):
    """The reports of all of a call's graphs, as one."""

    def __init__(self, graphs: list[Report]) -> None:
        super().__init__(
            [rewrite for graph in graphs for rewrite in graph.rewrites],
            without_repeated_cuts(declined for graph in graphs for declined in graph.declined),
            [note for graph in graphs for note in graph.notes],
            "".join(graph.failure for graph in graphs),
            [unfused for graph in graphs for unfused in graph.unfused],
            [run for graph in graphs for run in graph.passes],
        )
        self.graphs = graphs

    def __str__(self) -> str:
        breaks = f"\n  Dynamo cut the call into {len(self.graphs)} graphs." if len(self.graphs) > 1 else ""
        return super().__str__() + breaks

    __repr__ = __str__


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Runs `model(*args, **kwargs)` once without gradients, through the passes but not through Inductor.

    The call is real: a cache that it is given advances.
    """
    graphs: list[Report] = []

    def explaining(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        graphs.append(rewrite(module, Options.parse()))
        publish(graphs[-1])
        return module.forward

    def call() -> Any:
        # `model.compile()` would send the call to its own backend.
        return getattr(model, "forward", model)(*args, **kwargs)

    # A code object of its own keeps this from counting towards anyone's recompilation limit.
    entry = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    with torch.no_grad():
        torch.compile(entry, backend=explaining, dynamic=False, **_APART)()
    return Explanation(graphs)

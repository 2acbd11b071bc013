"""Helpers for testing a rewrite without waiting for Inductor."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from .ir import Op
from .ir.op import named_arguments
from .ir.printer import format_graph
from .ir.verifier import nodes_of
from .options import Options
from .passes import PIPELINE, Declined, Pass
from .report import Report
from .rewrite import rewrite


@dataclass
class Rewritten:
    """Calls a function through Dynamo and the passes, and runs the rewritten graphs eagerly."""

    function: Callable[..., Any]
    passes: Sequence[Pass] = PIPELINE
    dynamic: bool | None = False
    options: dict[str, Any] = field(default_factory=dict)
    graphs: list[fx.Graph] = field(default_factory=list, init=False)
    reports: list[Report] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            self.reports.append(rewrite(module, Options.parse(options={"passes": self.passes} | self.options)))
            self.graphs.append(module.graph)
            return module.forward

        self._compiled = torch.compile(self.function, backend=backend, dynamic=self.dynamic)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self._compiled(*args, **kwargs)

    @property
    def ops(self) -> Counter[str]:
        """The IR ops of the last graph."""
        return self.reports[-1].ops

    @property
    def declined(self) -> list[Declined]:
        return [declined for report in self.reports for declined in report.declined]

    def calls(self, kind: type[Op]) -> list[dict[str, Any]]:
        """The arguments, by name, of each op of this kind in the last graph."""
        return [named_arguments(node) for node in nodes_of(self.graphs[-1], kind)]

    def largest_temporary(self) -> int:
        """The bytes of the largest tensor that the last graph makes itself. Sizes must be static."""

        def memories(nodes: Any) -> set[torch.UntypedStorage]:
            values = (node.meta.get("val", node.meta.get("example_value")) for node in nodes)
            return {value.untyped_storage() for value in values if isinstance(value, torch.Tensor)}

        graph = self.graphs[-1]
        inputs = memories(graph.find_nodes(op="placeholder"))
        return max(int(memory.nbytes()) for memory in memories(graph.nodes) - inputs)

    def __str__(self) -> str:
        return format_graph(self.graphs[-1])


def check_rewrite(function: Callable[..., Any], *args: Any, tolerance: float = 1e-4, **settings: Any) -> Rewritten:
    """Asserts that `function` gives eager's results after the passes, and leaves its tensor arguments as eager does."""

    def copies() -> list[Any]:
        return [argument.clone() if isinstance(argument, torch.Tensor) else argument for argument in args]

    rewritten, ours, eagers = Rewritten(function, **settings), copies(), copies()
    with torch.no_grad():
        outcomes = [
            (call(*given), [a for a in given if isinstance(a, torch.Tensor)])
            for call, given in ((rewritten, ours), (function, eagers))
        ]
    torch.testing.assert_close(*outcomes, atol=tolerance, rtol=tolerance, equal_nan=True)
    return rewritten

"""Helpers for testing a rewrite without waiting for Inductor."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from .driver.options import Options, with_pass
from .driver.rewrite import rewrite
from .inspection.report import Report
from .ir import Op
from .ir import torch_internals as internals
from .ir.op import named_arguments
from .ir.printer import format_graph
from .ir.verifier import nodes_of
from .passes import PIPELINE, Context, Declined, Pass
from .passes.graph import op_name, remove_dead_code
from .passes.manager import CRASH_NOTE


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
        with torch.no_grad(), internals.always_recompiling():
            return self._compiled(*args, **kwargs)

    @property
    def ops(self) -> Counter[str]:
        """The IR ops of the last graph."""
        return self.reports[-1].ops

    @property
    def aten_ops(self) -> Counter[str]:
        """The last graph's ATen ops, by names such as "mul"."""
        return Counter(filter(None, map(op_name, self.graphs[-1].nodes)))

    @property
    def declined(self) -> list[Declined]:
        return [declined for report in self.reports for declined in report.declined]

    def calls(self, kind: type[Op]) -> list[dict[str, Any]]:
        """The arguments, by name, of each op of this kind in the last graph."""
        return [named_arguments(node) for node in nodes_of(self.graphs[-1], kind)]

    def largest_temporary(self) -> int:
        """The bytes of the largest tensor that the last graph makes itself. Sizes must be static."""

        def memories(nodes: Any) -> set[torch.UntypedStorage]:
            values = map(internals.example_of, nodes)
            return {value.untyped_storage() for value in values if isinstance(value, torch.Tensor)}

        graph = self.graphs[-1]
        inputs = memories(graph.find_nodes(op="placeholder"))
        return max(int(memory.nbytes()) for memory in memories(graph.nodes) - inputs)

    def __str__(self) -> str:
        return format_graph(self.graphs[-1])


def check_rewrite(function: Callable[..., Any], *args: Any, tolerance: float = 1e-4, **settings: Any) -> Rewritten:
    """Asserts that `function` gives eager's results after the passes, and leaves its tensor arguments as eager does.

    Both calls draw the same random numbers, and the same results and arguments must share memory after each.
    """
    rewritten, ours, eagers = Rewritten(function, **settings), _copies(args), _copies(args)
    with torch.random.fork_rng(devices={tensor.device for tensor in _tensors(args) if tensor.is_cuda}):
        got = rewritten(*ours), _tensors(ours)
    _require(bool(rewritten.reports), "the passes never ran: Dynamo found no tensor operations to compile")
    for report in rewritten.reports:
        # The backend goes on without the rewrite, so the results alone would hide this.
        _require(CRASH_NOTE not in (report.failure or ""), f"a pass crashed:\n{report.failure}")
    with torch.no_grad():
        want = function(*eagers), _tensors(eagers)
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance, equal_nan=True)
    _require(
        _memories(got) == _memories(want),
        f"the results and arguments lie in memories {_memories(got)}, but in eager mode in {_memories(want)}",
    )
    return rewritten


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in internals.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _copies(args: tuple[Any, ...]) -> Any:
    """With the same strides, and sharing memory among themselves as the arguments do."""
    copies = copy.deepcopy({id(tensor): tensor.detach() for tensor in _tensors(args)})
    return [internals.tree_map_only(torch.Tensor, lambda t: copies[id(t)], a) if _tensors(a) else a for a in args]


def _memories(tree: Any) -> list[int]:
    """For each plain tensor, the place of the first that has the same storage."""
    plain = (t for t in _tensors(tree) if type(t) is torch.Tensor and t.layout == torch.strided and t.numel())
    memories = [tensor.untyped_storage() for tensor in plain]
    return [memories.index(memory) for memory in memories]


def check_pass(
    under_test: Pass,
    function: Callable[..., Any],
    *args: Any,
    before: str | None = None,
    declines: str | None = None,
    **settings: Any,
) -> Rewritten:
    """As `check_rewrite`, for one pass: alone, or among the others and ahead of the one named `before`.

    It must change the graph or, given `declines`, leave it alone for a reason that holds those words.
    """
    changes: list[bool] = []
    reasons: list[str] = []

    @functools.wraps(under_test)
    def watched(graph: fx.Graph, context: Context) -> int | None:
        remove_dead_code(graph)
        text, earlier, unfused = format_graph(graph), len(context.declined), len(context.unfused)
        matches = under_test(graph, context)
        remove_dead_code(graph)
        changes.append(format_graph(graph) != text)
        reasons.extend(declined.reason for declined in (*context.declined[earlier:], *context.unfused[unfused:]))
        return matches

    others = [each for each in PIPELINE if each is not under_test]
    passes = [watched] if before is None else with_pass(watched, before=before, passes=others)
    rewritten = check_rewrite(function, *args, passes=passes, **settings)
    name = under_test.__name__
    for report in rewritten.reports:
        _require(not report.failure, f"rewriting with {name} failed:\n{report.failure}")
    _require(bool(changes), f"{name} never ran: no graph reached it")
    if declines is None:
        _require(any(changes), f"{name} changed nothing; its reasons: {reasons or 'none'}\n{rewritten}")
    else:
        _require(any(declines in reason for reason in reasons), f"{name} gave no reason with {declines!r}: {reasons}")
        _require(not any(changes), f"{name} declined, but changed the graph:\n{rewritten}")
    return rewritten


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)

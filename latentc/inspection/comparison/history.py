"""A graph as it was before the passes, and which pass changed which node."""

from collections import defaultdict
from typing import Any

from torch import fx

from ...ir import op_class
from ...ir.source import module_of, place_of
from ...passes.graph import is_pure, op_name, storages, written_by


class History:
    """It is shown the graph as traced, and then after each pass."""

    graph: fx.Graph
    original: fx.GraphModule

    def __init__(self) -> None:
        # From each node of the graph that the passes edit to what it was. Nodes that they add have no entry.
        self.originals: dict[fx.Node, fx.Node] = {}
        self._calls: dict[fx.Node, Any] = {}
        self._changed_by: dict[fx.Node, list[str]] = defaultdict(list)
        self._passes: list[str] = []

    def after_pass(self, name: str, graph: fx.Graph) -> None:
        before, self._calls = self._calls, _calls_of(graph)
        if not before:
            copy = fx.Graph()
            copy.output(copy.graph_copy(graph, self.originals))
            self.graph, self.original = graph, fx.GraphModule(graph.owning_module or {}, copy)
            return
        changed = [node for node in before | self._calls if before.get(node) != self._calls.get(node)]
        for node in changed:
            self._changed_by[node].append(name)
        if changed or list(before) != list(self._calls):
            self._passes.append(name)

    def checkpoints(self) -> set[fx.Node]:
        """The nodes that were kept but may now compute something else, and that are no views."""
        changed: set[fx.Node] = set()
        for node in self.graph.nodes:
            if node in self._changed_by or any(n in changed and _is_view(n) for n in node.all_input_nodes):
                changed.add(node)
        return {node for node in changed if node in self.originals and not _is_view(node)}

    def account_of(self, ends: list[fx.Node]) -> str:
        """Where `ends` are in the model, which ops lead to them, and which passes to suspect."""
        behind = list(ends)
        for node in behind:
            behind += [n for n in node.all_input_nodes if n not in behind and (n not in self.originals or _is_view(n))]
        calls = [node for node in ends if node.op.startswith("call")]
        ops = [node for node in behind if op_class(node) is not None and node not in calls]
        places = ", after ".join(map(_describe, calls[:1] + ops[:1]))
        blamed = {name for node in behind for name in self._changed_by.get(node, ())}
        names = ", ".join(name for name in self._passes if name in blamed or not blamed)
        first = f"The first difference is at {places}. " if places else ""
        return first + f'Skip these passes in turn with options={{"disable": [...]}} to find the wrong one: {names}'

    def writers_of(self, given: fx.Node) -> list[fx.Node]:
        """The nodes, erased ones too, that write this input or did."""
        now = [node for node in self.graph.nodes if _writes(node, given)]
        return now + [node for node, was in self.originals.items() if node not in now and _writes(was, given)]


def _calls_of(graph: fx.Graph) -> dict[fx.Node, Any]:
    return {node: (node.target, node.args, node.kwargs) for node in graph.nodes}


def _is_view(node: fx.Node) -> bool:
    return is_pure(node) and any(storages(node) & storages(source) for source in node.all_input_nodes)


def _writes(node: fx.Node, given: fx.Node) -> bool:
    return any(storages(target) & storages(given) for target in written_by(node))


def _describe(node: fx.Node) -> str:
    name = getattr(op_class(node), "name", None) or op_name(node) or str(node.target)
    return f"{name} ({f'{module_of(node)} at {place_of(node)}'.lstrip()})"

"""One call of the rewritten graph, and then one of the original, which is kept in step with it.

Rounding errors would grow from layer to layer, until they looked like faults. So wherever the two graphs compute the
same thing and agree on a row, the original goes on with the rewritten graph's row.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from ...ir import IndexerTopk, KvUpdate, RankSelection, formats, op_class
from ...ir.op import named_arguments
from ...ir.reductions import collective
from ...ir.torch_internals import is_batched, tree_leaves, tree_map_only
from ...lowering.comparison import differing
from ...passes.graph import op_name, schema_of, value, written_by
from .conventions import RANKINGS, with_ties_as_chosen, with_zeros_for_blind_queries

# In the metadata of a node that runs: the node of the passes' graph that it is a copy of.
REWRITTEN_NODE = "latentc_rewritten_node"


@dataclass(frozen=True)
class ComparisonPlan:
    kept: dict[fx.Node, fx.Node]  # from each original node that the passes kept, to what it is now
    checkpoints: set[fx.Node]
    tolerance: float


@dataclass
class Recording:
    """Its keys are nodes of the passes' graph."""

    results: dict[fx.Node, Any] = field(default_factory=dict)
    arguments: dict[fx.Node, list[Tensor]] = field(default_factory=dict)  # of the calls that run only once
    written: dict[fx.Node, list[Tensor]] = field(default_factory=dict)  # what those left in their arguments
    choices: dict[str | None, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by stack trace
    packed_writes: list[KvUpdate] = field(default_factory=list)


def runs_only_once(node: fx.Node) -> bool:
    """Whether the call may have effects that no copy of a tensor holds, as `PagedCache`'s on the host have."""
    if not node.op.startswith("call") or op_name(node) or op_class(node) or collective(node):
        return False
    is_wrapped = any(value(each) is None and each.op != "get_attr" for each in (node, *node.all_input_nodes))
    return schema_of(node) is not None or is_wrapped


def plain_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if type(leaf) in (Tensor, torch.nn.Parameter) and _is_dense(leaf)]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not is_batched(tensor)


def _copied(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if plain_tensors(tensor) else tensor, tree)


class _Run(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, plan: ComparisonPlan, recording: Recording) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.plan, self.recording = plan, recording

    def _computed_arguments(self, node: fx.Node) -> list[Tensor]:
        """A call's inputs of the graph, such as weights, are the same in both runs or are compared afterwards."""
        given = [leaf for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, fx.Node)]
        return plain_tensors([self.env[each] for each in given if each.op != "placeholder"])

    def _written_arguments(self, node: fx.Node) -> list[Tensor]:
        return plain_tensors([self.env[each] for each in written_by(node)]) if schema_of(node) else []


class RewrittenRun(_Run):
    def run_node(self, node: fx.Node) -> Any:
        known, recording = node.meta.get(REWRITTEN_NODE), self.recording
        if known is None:
            return super().run_node(node)
        if once := runs_only_once(known):
            recording.arguments[known] = _copied(self._computed_arguments(node))
        result = super().run_node(node)
        if once:
            recording.written[known] = _copied(self._written_arguments(node))
        if once or known in self.plan.checkpoints:
            recording.results[known] = _copied(result)
        if op_name(node) in RANKINGS or op_class(node) in (IndexerTopk, RankSelection):
            # The last is the likeliest to have the model's order, and wins among equals.
            recording.choices[node.meta.get("stack_trace")].insert(0, tree_leaves(result)[-1].clone())
        if op_class(node) is KvUpdate and named_arguments(node).get("cache_format", formats.PLAIN) != formats.PLAIN:
            recording.packed_writes.append(KvUpdate(**fx.map_arg(named_arguments(node), self.env.__getitem__)))
        return result


class OriginalRun(_Run):
    def __init__(self, module: fx.GraphModule, plan: ComparisonPlan, recording: Recording) -> None:
        super().__init__(module, plan, recording)
        self.first_difference: fx.Node | None = None
        self.arguments: list[tuple[fx.Node, Tensor, Tensor]] = []  # ours and the original's, of calls that ran once

    def run_node(self, node: fx.Node) -> Any:
        known, recording = self.plan.kept.get(node), self.recording
        if known in recording.arguments:
            return self._replay(node, known)
        result = super().run_node(node)
        if known is None:
            result = with_zeros_for_blind_queries(node, self.env, result)
        if op_name(node) in RANKINGS:
            choices = recording.choices.get(node.meta.get("stack_trace"), ())
            result = with_ties_as_chosen(node, self.env[node.all_input_nodes[0]], result, choices, self.plan.tolerance)
        if known in recording.results:
            self._fall_into_step(node, known, result)
        return result

    def _replay(self, node: fx.Node, known: fx.Node) -> Any:
        pairs = zip(self.recording.arguments[known], _copied(self._computed_arguments(node)), strict=False)
        self.arguments += [(known, ours, theirs) for ours, theirs in pairs]
        for tensor, left in zip(self._written_arguments(node), self.recording.written[known], strict=False):
            tensor.copy_(left)
        return self.recording.results[known]

    def _fall_into_step(self, node: fx.Node, known: fx.Node, result: Any) -> None:
        read = [self.env[each] for each in node.all_input_nodes if each not in written_by(node)]
        borrowed = {tensor.untyped_storage().data_ptr() for tensor in plain_tensors(read)}
        for ours, theirs in zip(plain_tensors(self.recording.results.pop(known)), plain_tensors(result), strict=False):
            # Indices may rightly differ here, in an order that nothing sees.
            if (
                theirs.is_floating_point()
                and theirs.numel()
                and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            ):
                wrong = differing(excused(ours, theirs), theirs, self.plan.tolerance).any(-1, keepdim=True)
                if self.first_difference is None and wrong.any():
                    self.first_difference = known
                if theirs.untyped_storage().data_ptr() not in borrowed:
                    theirs.copy_(torch.where(wrong, theirs.double(), ours.double()))


def excused(ours: Tensor, theirs: Tensor) -> Tensor:
    """Eager gives NaN for a query that sees no key, and for a NaN in a hidden row. latentc need not."""
    return torch.where(theirs.isnan(), torch.nan, ours.double()) if theirs.is_floating_point() else ours

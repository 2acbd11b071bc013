"""Takes one of Dynamo's graphs through the passes and the lowering."""

import re
from collections.abc import Sequence

import torch
from torch import fx

from .dumps import Dump
from .ir import IndexerTopk, Moe, Op, op_class
from .ir.reader import Reader
from .ir.verifier import VerificationError, nodes_of, verify
from .lowering import LoweredOp, lower_graph, schedule_notes
from .notes import notes_on
from .options import Options
from .passes import PIPELINE, Declined, Pass, run_passes
from .report import Report, Rewrite
from .retrace import needs_gradients, put_back, retrace

# Every pattern is anchored at a call with one of these in its name. Other graphs are not even traced again.
_ANCHORS = re.compile(r"softmax|scaled_dot_product_attention|topk|grouped_mm|bmm|repeat_interleave|latentc", re.I)
_NEEDS_GRADIENTS = (
    "the call needs gradients, and latentc is for inference; run it under torch.no_grad() or torch.inference_mode()"
)


def rewrite(module: fx.GraphModule, options: Options, passes: Sequence[Pass] = PIPELINE) -> Report:
    """Rewrites `module` in place. If no pattern is found, it stays exactly as it was."""
    dump = None if options.dump_dir is None else Dump(options.dump_dir)
    report = Report(notes=notes_on(module.graph))
    lowered: list[LoweredOp] = []
    anchor = next((node for node in module.graph.nodes if _is_anchor(node)), None)
    if anchor is not None and any(
        isinstance(n.meta.get("example_value"), torch.Tensor) for n in module.graph.find_nodes(op="placeholder")
    ):
        report.declined, lowered = _rewrite(module, anchor, options, passes, dump)
    report.rewrites = [Rewrite.of(op) for op in lowered if _is_counted(op.node)]
    report.notes += schedule_notes(lowered)
    if dump is not None:
        dump.finish(report, {kernel for op in lowered for kernel in op.kernels})
    return report


def _is_anchor(node: fx.Node) -> bool:
    return node.op.startswith("call") and _ANCHORS.search(str(node.target)) is not None


def _is_counted(node: fx.Node) -> bool:
    return getattr(op_class(node), "counted_as", None) is not None


def _rewrite(
    module: fx.GraphModule, anchor: fx.Node, options: Options, passes: Sequence[Pass], dump: Dump | None
) -> tuple[list[Declined], list[LoweredOp]]:
    try:
        traced = retrace(module)
        graph = traced.graph
        if dump is not None:
            dump.graph("traced", graph)
        declined = run_passes(graph, passes, options.disable, dump.graph if dump else None).declined
    except VerificationError:
        raise
    except Exception as error:
        # So far only a copy has been touched, so Inductor can still take the original.
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        return [Declined.at(anchor, "graph", f"tracing or rewriting it failed ({summary})")], []
    if not any(map(_is_counted, nodes_of(graph, Op))):
        return declined, []
    if needs_gradients(module):
        kinds = {node: "indexer" if op_class(node) is IndexerTopk else "attention" for node in nodes_of(graph, Reader)}
        kinds |= dict.fromkeys(nodes_of(graph, Moe), "experts")
        return declined + [Declined.at(node, kind, _NEEDS_GRADIENTS) for node, kind in kinds.items()], []
    lowered = lower_graph(graph, options.kernels, options.check)
    verify(graph)
    if dump is not None:
        dump.graph("lowered", graph)
    put_back(traced, module)
    return declined, lowered

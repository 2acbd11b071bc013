"""Takes one of Dynamo's graphs through the passes and the lowering."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator

import torch
from torch import fx

from ..inspection.comparison import ComparedGraph, History
from ..inspection.dumps import Dump, dumping
from ..inspection.misses import Search
from ..inspection.misses.flow import is_opaque
from ..inspection.notes import note_recompiling, notes_on
from ..inspection.report import Report, Rewrite
from ..integrations.foreign_modules import foreign_products
from ..ir import IndexerTopk, Moe, Op, bind, op_class
from ..ir.reader import Reader
from ..ir.verifier import VerificationError, nodes_of, verify
from ..lowering import Preview, lower_graph
from ..passes import PIPELINE, Declined, assemble_cat, functionalise_locals, run_passes
from .options import Options
from .retrace import example_inputs, needs_gradients, put_back, retrace

# Every pattern is anchored at a call with one of these in its name, or at a lookup. Other graphs are never rewritten.
_ANCHORS = re.compile(
    r"softm(ax|in)|exp_?\b|scaled_dot_product_attention|topk|sort|grouped_mm|bmm|repeat_interleave|latentc", re.I
)
_LOOKUPS = re.compile(r"getitem|index_select")
# A piece of a block that graph breaks have cut, or a block in another form, has one of these or a custom op.
_PIECES = re.compile(r"expand|repeat|broadcast|einsum|matmul|relu|attention")
Observer = Callable[[str, fx.Graph], None]
_NEEDS_GRADIENTS = (
    "the call needs gradients, and latentc is for inference; run it under torch.no_grad() or torch.inference_mode()"
)


def rewrite(module: fx.GraphModule, options: Options) -> Report:
    """Rewrites `module` in place. If no pattern is found, it stays exactly as it was."""
    report = Report(notes=notes_on(module.graph))
    search = Search(module, [each.__name__ for each in options.passes if each.__name__ not in options.disable])
    with dumping(options.dump_dir, report) as dump:
        if any(isinstance(value, torch.Tensor) for value in example_inputs(module)):
            _rewrite(module, options, report, dump, search)
        search.add_to(report)
        note_recompiling(report)
    return report


def _rewrite(module: fx.GraphModule, options: Options, report: Report, dump: Dump | None, search: Search) -> None:
    # What a pass from outside looks for or makes is not known, so it sees every graph, and its work is kept.
    extended = not set(options.passes) <= set(PIPELINE)
    anchor = next((node for node in _calls(module) if extended or _is_anchor(node)), None)
    if anchor is None:
        _look_for_pieces(module, search)
        return
    history = History()
    observers: list[Observer] = [search.after_pass, *([dump.graph] if dump else [])]
    observers += [history.after_pass] if options.compare else []
    traced = _run_passes(module, anchor, options, report, observers)
    if traced is None or not (extended or any(map(_is_counted, nodes_of(traced.graph, Op)))):
        report.unfused = []
        return
    if needs_gradients(module):
        report.declined += _declined_for_gradients(traced.graph)
        return
    report.declined += foreign_products(module.graph)
    lowered = lower_graph(traced.graph, options.kernels, options.check, options.compare, options.batch_invariant)
    verify(traced.graph)
    report.rewrites = [Rewrite.of(node) for node in lowered if _is_counted(node)]
    report.notes += [note for op in report.rewrites if op.runs_on == "triton" for note in op.preview.notes()]
    if dump is not None:
        dump.graph("lowered", traced.graph, {node: Preview(bind(node)).kernels() for node in lowered})
    if options.compare:
        module.forward = ComparedGraph(module, history)
    put_back(traced, module)


def _is_anchor(node: fx.Node) -> bool:
    """Experts whose ids come from elsewhere show only as a lookup, by a tensor, in a stack of matrices."""
    if _ANCHORS.search(str(node.target)):
        return True
    if not _LOOKUPS.search(str(node.target)):
        return False
    examples = [source.meta.get("example_value") for source in node.all_input_nodes]
    if (
        len(examples) != 2
        or not isinstance(stack := examples[0], torch.Tensor)
        or isinstance(examples[1], torch.SymInt)
    ):
        return False
    return stack.ndim == 3 and stack.is_floating_point()


def _look_for_pieces(module: fx.GraphModule, search: Search) -> None:
    """In a graph where nothing can match. Nothing is lost either, then, if it cannot be traced again."""
    if any(
        _PIECES.search(str(node.target)) or hasattr(node.target, "overloads") or is_opaque(node)
        for node in _calls(module)
    ):
        with contextlib.suppress(Exception):
            graph = retrace(module).graph
            run_passes(graph, [assemble_cat, functionalise_locals])
            search.look_in(graph)


def _calls(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those of its subgraphs too, such as a checkpoint's."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return (node for graph in graphs for node in graph.nodes if node.op.startswith("call"))


def _is_counted(node: fx.Node) -> bool:
    return getattr(op_class(node), "counted_as", None) is not None


def _run_passes(
    module: fx.GraphModule, anchor: fx.Node, options: Options, report: Report, observers: list[Observer]
) -> fx.GraphModule | None:
    def after_each(name: str, graph: fx.Graph) -> None:
        for observe in observers:
            observe(name, graph)

    try:
        traced = retrace(module)
        after_each("traced", traced.graph)
        context = run_passes(traced.graph, options.passes, options.disable, after_each, options.check)
        report.passes, report.unfused = context.runs, context.unfused
        for declined in context.declined:
            # A sparse attention over an expanded cache is lowered too, and what it stores is the model's own choice.
            if declined.what == "cache" and not options.strict:
                report.notes += {str(declined)} - set(report.notes)
            else:
                report.declined.append(declined)
    except VerificationError:
        raise
    except Exception as error:
        # So far only a copy has been touched, so Inductor can still take the original.
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        # A graph for training would not have been rewritten anyway, and may well hold nothing of ours.
        if options.strict or not needs_gradients(module):
            report.declined.append(Declined.at(anchor, "graph", f"tracing or rewriting it failed ({summary})"))
        report.failure = "".join(traceback.format_exception(error))
        return None
    return traced


def _declined_for_gradients(graph: fx.Graph) -> list[Declined]:
    kinds = {node: "indexer" if op_class(node) is IndexerTopk else "attention" for node in nodes_of(graph, Reader)}
    kinds |= dict.fromkeys(nodes_of(graph, Moe), "experts")
    return [Declined.at(node, kind, _NEEDS_GRADIENTS) for node, kind in kinds.items()]

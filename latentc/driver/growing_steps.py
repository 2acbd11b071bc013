"""Turns a step that concatenates to its caches into one that writes in place, which `GrowingStep` can replay.

What depends on the caches' length, such as the mask, is cut off and runs first, uncompiled. The rest then sees that
length only as the values of its slots and bounds.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from ..ir import KvUpdate, MlaAttention, Op, op_class
from ..ir import torch_internals as internals
from ..ir.op import named_arguments
from ..ir.reader import Reader
from ..ir.sizes import Prover
from ..ir.torch_internals import example_of
from ..ir.verifier import nodes_of
from ..passes import merge_cache_writes, run_passes
from ..passes.analysis.views import CONCATENATIONS, RESHAPES
from ..passes.builder import Builder
from ..passes.fusion import fuse_cache_writes
from ..passes.graph import Decline, arguments, is_tensor, op_name, shape, value, written_by
from ..runtime.growing_step import Growth
from .plain_steps import plain_step

_CACHES = ("latent_cache", "rope_cache")


class HeldStep(NamedTuple):
    module: fx.GraphModule
    inputs: list[Any]
    growth: Growth


class _Append(NamedTuple):
    past: fx.Node
    rows: fx.Node
    axis: int
    views: list[fx.Node]  # between the concatenation and the attentions


def hold_caches(module: fx.GraphModule, inputs: list[Any], disable: Collection[str] = ()) -> HeldStep | None:
    """None unless `module` is a step on caches of symbolic length. It declines one that cannot be held."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in given:
        node.meta["val"] = example_of(node)
    results: Any = graph.output_node().args[0]
    readers = nodes_of(graph, Reader)
    appends = {node: found for node in results if (found := _append_at(node))}
    if not appends or not readers or not all(shape(named_arguments(node)["q"])[1].is_Integer for node in readers):
        return None
    if any(op_class(node) is not MlaAttention for node in readers) or any(map(written_by, graph.nodes)):
        raise Decline("it has an indexer, or writes a tensor in place")
    if graph.find_nodes(op="get_attr") or not all(is_tensor(node) and node not in given for node in results):
        raise Decline("it holds a subgraph, or returns an input or a number")
    batch, tokens, length = _agree_on_sizes(appends, readers)
    _end_at(readers, length + tokens)
    held = {node for cat, append in appends.items() for node in (cat, append.past, *append.views)}
    early = _early_nodes(graph, batch.free_symbols, held | set(readers))
    if early & {*held, *readers, *results} or any(op_class(node) for node in early):
        raise Decline("more than its masks and positions depends on the cache's length")
    late = [node for node in graph.nodes if node.op.startswith("call") and node not in early and node not in held]
    sources = {source for node in late for source in node.all_input_nodes} | {each.rows for each in appends.values()}
    taken = [node for node in graph.nodes if node in sources - held and (node in early or node.op == "placeholder")]
    masks = [node for node in taken if _symbols_of(node) - batch.free_symbols]
    for mask in masks:
        if not is_tensor(mask) or shape(mask)[-1:] != (length + tokens,) or not _only_masks(mask, early, batch):
            raise Decline("more than its masks and positions depends on the cache's length")
    sizes = [node for node in given if not is_tensor(node) and _symbols_of(node) & batch.free_symbols]
    operands = [node for node in dict.fromkeys([*sizes, *taken]) if node not in masks]
    others = [node for node in results if node not in appends]
    body, caches = _body(graph, {*late}, operands, masks, appends, others)
    run_passes(body, [merge_cache_writes, fuse_cache_writes], disable)
    if (step := plain_step(body, caches)) is None:
        raise Decline("it holds an op that may wait for the card, or returns a view")
    examples = [
        given[operands[place]] if operands[place:] and operands[place] in given else internals.as_input(value(node))
        for place, node in enumerate(body.find_nodes(op="placeholder"))
    ]
    prepare = _prologue(graph, early, operands, masks, [append.past for append in appends.values()])
    places = [[*appends, *others].index(node) for node in results]
    growth = Growth(step, prepare, int(tokens), [append.axis for append in appends.values()], places)
    return HeldStep(fx.GraphModule(module, body), examples, growth)


def _append_at(node: Any) -> _Append | None:
    if not is_tensor(node) or op_name(node) not in CONCATENATIONS or len(arguments(node)["tensors"]) != 2:
        return None
    (past, rows), axis = arguments(node)["tensors"], arguments(node)["dim"] % value(node).ndim
    if past.op != "placeholder" or value(past).ndim != value(node).ndim or not shape(past)[axis].is_Symbol:
        return None
    views, pending = list[fx.Node](), [node]
    while pending:
        users = [user for user in pending.pop().users if op_name(user) in RESHAPES]
        views, pending = views + users, pending + users
    return _Append(past, rows, axis, views)


def _agree_on_sizes(appends: dict[fx.Node, _Append], readers: list[fx.Node]) -> tuple[sympy.Expr, ...]:
    """The batch, the new tokens and the length. A guard keeps the caches' lengths equal."""
    first = next(iter(appends.values()))
    prover = Prover(internals.maybe_get_fake_mode(value(first.past)).shape_env)  # type: ignore[union-attr]
    if not all(
        prover.hold_equal(shape(each.past)[each.axis], shape(first.past)[first.axis]) for each in appends.values()
    ):
        raise Decline("its caches differ in length")
    (batch, tokens), length = shape(named_arguments(readers[0])["q"])[:2], shape(first.past)[first.axis]
    if not batch.is_Atom or batch == length:
        raise Decline("its batch is not a size of its own")
    forms: dict[fx.Node, tuple[sympy.Expr, ...]] = {}
    for cat, (past, rows, axis, views) in appends.items():
        width, middle = shape(past)[-1], shape(cat)[1:-1]
        forms |= dict.fromkeys([cat, *views], (batch, length + tokens, width))
        is_rows = shape(past)[0] == batch and 0 < axis <= len(middle) and sympy.prod(middle) == length + tokens
        is_plain = value(past).is_contiguous() and value(past).dtype == value(rows).dtype and width.is_Integer
        if not (is_rows and is_plain and len(past.users) == 1 and axis - value(past).ndim == -2):
            raise Decline("a cache is not one contiguous row for each token, or has other readers")
        users = {user for node in (cat, *views) for user in node.users} - {*views, *readers}
        if users != {cat.graph.output_node()} or any(user.op == "output" for view in views for user in view.users):
            raise Decline("something other than an attention reads a cache")
    for named in map(named_arguments, readers):
        caches = [named.pop(name) for name in _CACHES if named.get(name) is not None]
        is_read_whole = all(forms.get(cache) == shape(cache) for cache in caches) and named.get("block_table") is None
        if not is_read_whole or any(each in forms for each in named.values() if isinstance(each, fx.Node)):
            raise Decline("an attention reads something other than the rows of a growing cache")
    return batch, tokens, length


def _end_at(readers: list[fx.Node], grown: sympy.Expr) -> None:
    """Bounds the attentions by the grown length, which their caches' shape will no longer give."""
    ends: dict[fx.Node | None, fx.Node] = {}
    for reader in readers:
        named, build = named_arguments(reader), Builder(reader)
        if (end := named.get("key_end")) not in ends:
            whole = build.full([1, 1], grown, dtype=torch.int32, device=value(named["q"]).device)
            ends[end] = whole if end is None else build.minimum(end, whole)
        reader.args, reader.kwargs = (), named | {"key_end": ends[end]}


def _symbols_of(node: fx.Node) -> set[sympy.Symbol]:
    leaves = internals.tree_leaves(value(node))
    sizes = [
        size for leaf in leaves for size in ((*leaf.shape, *leaf.stride()) if isinstance(leaf, Tensor) else [leaf])
    ]
    symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool)
    return {symbol for size in sizes if isinstance(size, symbolic) for symbol in size.node.expr.free_symbols}


def _early_nodes(graph: fx.Graph, steady: set[sympy.Symbol], exempt: set[fx.Node]) -> set[fx.Node]:
    """The calls that meet a size other than the batch, and all that they need."""
    varying = {node for node in graph.nodes if _symbols_of(node) - steady}
    calls = (node for node in graph.nodes if node.op.startswith("call") and node not in exempt)
    pending, early = [node for node in calls if varying & {node, *node.all_input_nodes}], set()
    while pending:
        if (node := pending.pop()) not in early and (node.op != "placeholder" or node in exempt):
            early.add(node)
            pending += node.all_input_nodes
    return early


def _only_masks(mask: fx.Node, early: set[fx.Node], batch: sympy.Expr) -> bool:
    takers = [named_arguments(user) if op_class(user) else {} for user in mask.users if user not in early]
    is_mask = all([name for name, each in named.items() if each is mask] == ["mask"] for named in takers)
    return is_mask and all(size.free_symbols <= batch.free_symbols for size in shape(mask)[:-1])


def _body(
    graph: fx.Graph, late: set[fx.Node], operands: list[fx.Node], masks: list[fx.Node],
    appends: dict[fx.Node, _Append], results: list[fx.Node],
) -> tuple[fx.Graph, list[fx.Node]]:  # fmt: skip
    """And its caches. The symbol of the old length stands for their capacity."""
    body, first = fx.Graph(), next(iter(appends.values()))
    past, rows = value(first.past), value(first.rows)
    batch, capacity, tokens = past.shape[0], past.shape[-2], rows.shape[-2]

    def take(like: fx.Node, sizes: Iterable[Any] | None = None, dtype: torch.dtype | None = None) -> fx.Node:
        node = body.placeholder(f"input_{len(body.nodes)}")
        if sizes is None:
            node.meta = {key: like.meta[key] for key in ("val", "tensor_dict") if key in like.meta}
        else:
            with internals.maybe_get_fake_mode(past):  # type: ignore[union-attr]
                node.meta["val"] = value(like).new_empty(tuple(sizes), dtype=dtype)
        return node

    copies = {node: take(node) for node in operands}
    copies |= {mask: take(mask, (*value(mask).shape[:-1], capacity)) for mask in masks}
    slots = take(first.past, (batch, tokens), torch.int64)
    caches = {cat: take(cat, (batch, capacity, value(cat).shape[-1])) for cat in appends}
    end, kernels = body.output(()), named_arguments(nodes_of(graph, Op)[0])["kernels"]
    for node in graph.nodes:
        if node in appends:
            copies |= dict.fromkeys([*appends[node].views, node], cache := caches[node])
            build, sizes = Builder(end, node), (*shape(slots), shape(cache)[-1])
            new = build.reshaped(copies[appends[node].rows], sizes)
            build.op(
                KvUpdate,
                latent_cache=cache,
                rope_cache=None,
                latent=new,
                rope=None,
                slot_mapping=slots,
                kernels=kernels,
            )
        elif node in late:
            with body.inserting_before(end):
                copies[node] = body.node_copy(node, copies.__getitem__)
    end.args = (tuple(copies[node] for node in results),)
    return body, list(caches.values())


def _prologue(graph: fx.Graph, early: set[fx.Node], *results: list[fx.Node]) -> Any:
    prologue, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        if node.op == "placeholder" or node in early:
            copies[node] = prologue.node_copy(node, copies.__getitem__)
    prologue.output(fx.map_arg(results, copies.__getitem__))
    return fx.GraphModule({}, prologue).forward

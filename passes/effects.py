"""What a node does besides computing its value, and which tensors share memory.

Every pass asks here before it moves, merges, deletes or looks through a node. Memory is known by the storages of the
fake values, and a tensor never changes its shape or its memory: the re-trace sees to that. A call that is not known
may write whatever it is given, and may return it.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Hashable

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from ..ir import op_class
from ..ir import torch_internals as internals
from ..ir.reductions import collective
from .nodes import arguments, descendants, is_size, is_weight_only_product, notes_of, op_name, schema_of, value

GROUPED_PRODUCTS = frozenset({"aten._grouped_mm.default", "transformers.grouped_mm_fallback.default"})
# Batch norm and its kin update these, although their schemas do not say so, unless a switch is off.
_STATISTICS = ("running_mean", "running_var")
_STATISTICS_SWITCHES = ("training", "use_input_stats")
_AUGMENTED = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "setitem")


def storages(node: fx.Node) -> set[StorageWeakRef]:
    fake = value(node)
    leaves = [fake] if isinstance(fake, torch.Tensor) else internals.tree_leaves(fake)
    tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if tensor.layout == torch.strided}


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether the node picks from a tuple or computes with sizes."""
    if node.target is operator.getitem:
        return True
    is_scalar = isinstance(value(node), (torch.SymInt, torch.SymFloat, torch.SymBool))
    return is_scalar and (bool(op_name(node)) or not any(map(storages, node.all_input_nodes)))


def _is_known(node: fx.Node) -> bool:
    """Whether its schema and its fake value tell all that the node writes and returns."""
    return (
        not node.op.startswith("call")
        or getattr(node.target, "namespace", None) in ("aten", "prims", "latentc")
        or _is_arithmetic(node)
        or bool(collective(node))
        or is_weight_only_product(node)
        or str(node.target) in GROUPED_PRODUCTS
    )


def _surely_written_by(node: fx.Node) -> list[fx.Node]:
    schema, written = schema_of(node), []
    if schema is not None and (schema.is_mutable or "norm" in op_name(node)):
        given = arguments(node)
        written = [given[a.name] for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
        if op_name(node) and all(given.get(switch, True) for switch in _STATISTICS_SWITCHES):
            written += [given.get(name) for name in _STATISTICS]
    elif schema is None and not _is_known(node):
        # A call on a DTensor or under `vmap` has only Python's conventions to go by.
        name = getattr(node.target, "__name__", str(node.target))
        in_place = name.strip("_") in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
        written = [node.args[:1] if in_place or node.kwargs.get("inplace") else (), node.kwargs.get("out")]
    return [leaf for leaf in internals.tree_leaves(written) if isinstance(leaf, fx.Node)] if written else []


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that `node` writes. For a call without a schema, that may be any."""
    if schema_of(node) is None and not _is_known(node):
        return list(filter(storages, node.all_input_nodes))
    return _surely_written_by(node)


def is_pure(node: fx.Node) -> bool:
    """Whether `node` does nothing but compute its value from its arguments."""
    if node.op != "call_function":
        return False
    if _is_arithmetic(node):
        return op_name(node) not in ("item", "_local_scalar_dense")
    if is_weight_only_product(node):
        return True
    if not (op_name(node) or op_class(node)) or written_by(node) or not schema_of(node).returns:
        return False
    return not _is_random(node)


def _is_random(node: fx.Node) -> bool:
    if op_name(node) == "dropout":
        return bool(arguments(node)["train"]) and arguments(node)["p"] != 0
    if op_name(node) == "scaled_dot_product_attention":
        return arguments(node)["dropout_p"] != 0
    return torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]


def dead_code(graph: fx.Graph, spent: Collection[fx.Node] = ()) -> list[fx.Node]:
    """The nodes that nothing needs, last first. Those in `spent` have had their effects taken over."""
    dead: dict[fx.Node, None] = {}
    for node in reversed(graph.nodes):
        if node.users.keys() <= dead.keys() and (node.op == "get_attr" or node in spent or is_pure(node)):
            dead[node] = None
    return list(dead)


def remove_dead_code(graph: fx.Graph, spent: Collection[fx.Node] = ()) -> None:
    for node in dead_code(graph, spent):
        graph.erase_node(node)


def only_feeds(start: fx.Node, sink: fx.Node) -> bool:
    """Whether `start` dies once `sink` is replaced."""
    reached = descendants(start, lambda node: node is not sink and not is_size(node))
    return all(node is sink or is_pure(node) for node in reached)


def maker(node: fx.Node) -> fx.Node:
    """The node that made the memory of `node`, or the input that brought it."""
    memory = storages(node)
    while (parent := next((n for n in node.all_input_nodes if memory & storages(n)), None)) is not None:
        node = parent
    return node


def aliases(node: fx.Node) -> list[fx.Node]:
    """In graph order: the node that made the memory of `node`, or all the inputs that have it, and every view of it."""
    memory, root = storages(node), maker(node)

    def shares(other: fx.Node) -> bool:
        return not memory.isdisjoint(storages(other))

    roots = {root, *(twin for each in memory for twin in _inputs_by_memory(node.graph).get(each, ()))}
    return sorted({*roots, *(view for root in roots for view in filter(shares, descendants(root, shares)))})


def _inputs_by_memory(graph: fx.Graph) -> dict[StorageWeakRef, list[fx.Node]]:
    notes = notes_of(graph)
    if "inputs_by_memory" not in notes:
        notes["inputs_by_memory"] = defaultdict(list)
        for node in graph.find_nodes(op="placeholder"):
            for memory in storages(node):
                notes["inputs_by_memory"][memory].append(node)
    return notes["inputs_by_memory"]


def is_returned(node: fx.Node) -> bool:
    """Whether the caller gets the memory of `node`."""
    return any(user.op == "output" for view in aliases(node) for user in view.users)


def is_unseen_after(write: fx.Node, but: fx.Node | None = None) -> bool:
    """Whether an in-place op writes a temporary that is afterwards seen only as the op's own result, or as `but`."""
    views = aliases(write)
    earlier = [view for view in views if view < write]
    return (
        is_pure(views[0])
        and all(is_size(user) or not write < user for view in earlier if view is not but for user in view.users)
        # A call that is not known may have kept the tensor, and `as_strided` reaches beyond its argument.
        and all(_is_known(user) for view in earlier for user in view.users)
        and not any(op_name(user).startswith("as_strided") for view in views for user in view.users)
    )


def note_moved_memory(graph: fx.Graph) -> None:
    """Tells every `Writes` that some tensor which is written has a new fake value."""
    notes_of(graph)["moves"] = notes_of(graph).get("moves", 0) + 1


def may_write(node: fx.Node) -> bool:
    return not _is_known(node) or bool(written_by(node))


class Writes:
    """Which nodes may write which memory. A snapshot, to be taken again after a pass adds a write."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._notes = graph, notes_of(graph)
        self._take()

    def to(self, node: fx.Node) -> list[fx.Node]:
        """In graph order, all that may write the memory of `node`."""
        self._refresh()
        if not (self._writers or self._suspects):
            return []
        sure = (writer for memory in self._pooled(node) for writer in self._writers.get(memory, ()))
        return sorted({*sure, *(call for memory in storages(node) for call in self._suspects.get(memory, ()))})

    def declared_to(self, node: fx.Node) -> list[fx.Node]:
        """Those of them that are known to."""
        return [w for w in self.to(node) if any(storages(node) & storages(t) for t in _surely_written_by(w))]

    def between(self, node: fx.Node, first: fx.Node, last: fx.Node) -> bool:
        """Whether the memory of `node` may be written after `first` and before `last`."""
        return any(first < writer < last for writer in self.to(node))

    def may_overlap(self, one: fx.Node, other: fx.Node) -> bool:
        self._refresh()
        return not self._pooled(one).isdisjoint(self._pooled(other))

    def has_hidden_aliases(self, node: fx.Node) -> bool:
        """Whether a call that is not known is given the memory of `node`, so that `aliases` may miss some."""
        self._refresh()
        return any(memory in self._suspects for memory in storages(node))

    def can_delay(self, write: fx.Node, until: fx.Node) -> bool:
        """Whether nothing before `until` touches what `write` writes, or changes what it reads."""
        node, targets = write, written_by(write)
        while (node := node.next) is not until:
            is_view = is_size(node) or (is_pure(node) and maker(node) is not node)
            if not is_view and any(self.may_overlap(used, t) for used in node.all_input_nodes for t in targets):
                return False
        return not any(self.between(source, write, until) for source in write.all_input_nodes)

    def _refresh(self) -> None:
        if self._moves != self._notes.get("moves"):
            self._take()

    def _take(self) -> None:
        self._moves = self._notes.get("moves")
        self._writers: dict[Hashable, list[fx.Node]] = defaultdict(list)
        self._suspects: dict[Hashable, list[fx.Node]] = defaultdict(list)
        # What a call that is not known takes and gives is pooled: a write to any of it may be a write to all.
        self._pools: dict[Hashable, Hashable] = {}
        for node in self._graph.nodes:
            is_known = _is_known(node)
            if not is_known or (node.target is operator.getitem and value(node) is None):
                pools = [pool for each in (node, *node.all_input_nodes) for pool in self._pooled(each)]
                self._pools.update({pool: pools[0] for pool in pools if pool != pools[0]})
            for source in () if is_known else node.all_input_nodes:
                for memory in storages(source):
                    self._suspects[memory].append(node)
        for node in self._graph.nodes:
            for target in _surely_written_by(node):
                for pool in self._pooled(target):
                    self._writers[pool].append(node)

    def _pooled(self, node: fx.Node) -> set[Hashable]:
        """A DTensor or a tensor under `vmap` has no fake value, so its name stands for its memory."""
        own: set[Hashable] = {node.name} if value(node) is None else {memory.cdata for memory in storages(node)}
        return set(map(self._pool_of, own))

    def _pool_of(self, memory: Hashable) -> Hashable:
        path = []
        while memory in self._pools:
            path.append(memory)
            memory = self._pools[memory]
        self._pools.update(dict.fromkeys(path, memory))
        return memory

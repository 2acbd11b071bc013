"""The rules that every graph must keep, checked after each pass."""

from collections.abc import Callable, Iterator

from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from .attention import Attention
from .indexer import IndexerTopk
from .kv_update import KvUpdate
from .moe import Moe, ReduceIfNeeded
from .op import Op, bind, named_arguments, op_class
from .printer import format_node
from .reader import Reader
from .reductions import reduction_after
from .source import place_of

Violation = tuple[fx.Node, str]


class VerificationError(RuntimeError):
    pass


def storage_of(node: fx.Node) -> StorageWeakRef:
    """Equal for nodes whose values share memory."""
    return StorageWeakRef(node.meta["val"].untyped_storage())


def nodes_of(graph: fx.Graph, kind: type[Op]) -> list[fx.Node]:
    return [node for node in graph.nodes if (cls := op_class(node)) and issubclass(cls, kind)]


def cache_groups(graph: fx.Graph) -> dict[StorageWeakRef, set[str]]:
    """For each cache, who reads it: "attention", "indexer" or, for one pool that holds both, both."""
    groups: dict[StorageWeakRef, set[str]] = {}
    for kind, argument, group in ((Attention, "latent_cache", "attention"), (IndexerTopk, "key_cache", "indexer")):
        for node in nodes_of(graph, kind):
            groups.setdefault(storage_of(named_arguments(node)[argument]), set()).add(group)
    return groups


def _arguments_are_valid(graph: fx.Graph) -> Iterator[Violation]:
    for node in nodes_of(graph, Op):
        try:
            bind(node).validate()
        except (ValueError, TypeError) as error:
            yield node, str(error)


def _readers_see_no_slots(graph: fx.Graph) -> Iterator[Violation]:
    slots = {named_arguments(node)["slot_mapping"] for node in nodes_of(graph, KvUpdate)}
    for node in nodes_of(graph, Reader):
        if slots.intersection(node.all_input_nodes):
            yield node, "an op that reads a cache is given a slot mapping"


def _addresses_are_not_borrowed(graph: fx.Graph) -> Iterator[Violation]:
    groups = cache_groups(graph)
    uses: list[tuple[fx.Node, str, str]] = []
    for node in nodes_of(graph, KvUpdate):
        given = named_arguments(node)
        readers = groups.get(storage_of(given["latent_cache"]), set())
        if len(readers) == 1:
            uses.append((node, "slot_mapping", min(readers)))
    uses += [(node, "block_table", "attention") for node in nodes_of(graph, Attention)]
    uses += [(node, "block_table", "indexer") for node in nodes_of(graph, IndexerTopk)]
    owners: dict[fx.Node, str] = {}
    for node, argument, group in uses:
        address = named_arguments(node).get(argument)
        if address is not None and owners.setdefault(address, group) != group:
            yield node, f"the indexer and the attention share one {argument}; each needs its own"


def leaves_sum_to_caller(moe: fx.Node) -> bool:
    given = named_arguments(moe)
    return given.get("sharding") == "partial" and not given.get("group")


def _routed_reductions_are_inside(graph: fx.Graph) -> Iterator[Violation]:
    complete = [node for node in nodes_of(graph, Moe) if not leaves_sum_to_caller(node)]
    # One walk serves all layers, since each one's result reaches the end of the graph through the residual.
    if (reduction := reduction_after(*complete, *nodes_of(graph, ReduceIfNeeded))) is not None:
        yield reduction, "routed experts are reduced outside their op, whose result is complete; give it the group"


RULES: tuple[Callable[[fx.Graph], Iterator[Violation]], ...] = (
    _arguments_are_valid,
    _readers_see_no_slots,
    _addresses_are_not_borrowed,
    _routed_reductions_are_inside,
)


def verify(graph: fx.Graph) -> None:
    try:
        graph.lint()
    except RuntimeError as error:
        raise VerificationError(str(error)) from error
    for rule in RULES:
        for node, problem in rule(graph):
            raise VerificationError(f"{problem}\n  {format_node(node)}\n  at {place_of(node)}")

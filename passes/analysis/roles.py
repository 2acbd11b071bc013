"""Tells which of an attention's axes are sequences, queries and heads, and whether it is MLA at all."""

from dataclasses import dataclass

from torch import fx

from ..graph import Decline, Writes, aliases, arguments, op_name, storages
from .access import Access, Axis, size_of
from .arithmetic import scaled
from .biases import axes_of
from .contraction import as_contraction
from .latent import Latent
from .lineage import origin, projected_from
from .selection import Selection
from .softmax_attention import SoftmaxAttention
from .tracer import Tracer
from .views import CONCATENATIONS, GATHERS


@dataclass
class Roles:
    batch: list[Axis]
    queries: list[Axis]
    heads: list[Axis]

    @classmethod
    def of(cls, rows: list[Axis], batch: set[Axis], heads: set[Axis]) -> "Roles":
        groups = batch, set(rows) - batch - heads, heads
        return cls(*([axis for axis in rows if axis in group] for group in groups))

    @property
    def rows(self) -> tuple[list[Axis], ...]:
        return self.batch, self.queries, self.heads


def latent_roles(tracer: Tracer, attention: SoftmaxAttention, latent: Latent, selection: Selection | None) -> Roles:
    """Sequences are what the cache varies along, heads what the weights vary along, and queries the rest."""
    rows = set(attention.rows)
    batch = rows & latent.rows.axes
    if latent.keys or latent.values:
        heads = rows & {axis for side in (latent.keys, latent.values) if side for axis in side.weight_axes}
    else:
        heads = _absorbed_heads(tracer, latent) & rows - batch or _unmasked_axis(attention, selection, batch)
    if selection is not None and latent.keys is None and latent.values is None:
        # The op has one selection for all heads, so heads that differ in theirs count as queries.
        heads -= selection.axes
    if batch & heads:
        raise Decline("its heads do not share one latent")
    return Roles.of(attention.rows, batch, heads)


def _absorbed_heads(tracer: Tracer, latent: Latent) -> set[Axis]:
    """What the weights vary along that took the queries to the latent's width."""
    product = as_contraction(tracer, scaled(tracer, latent.content.query)[1])
    sides = product and product.ordered_by([latent.content.width])
    return sides[0].axes if sides else set()


def _unmasked_axis(attention: SoftmaxAttention, selection: Selection | None, batch: set[Axis]) -> set[Axis]:
    hiding = [access for access, _ in attention.scores.conditions]
    parts = (*hiding, attention.last_key, selection)
    taken = batch | axes_of(attention.scores.bias) | {axis for part in parts if part for axis in part.axes}
    free = [axis for axis in attention.rows if axis not in taken and axis.size.is_Integer]
    return set([axis for axis in free if attention.sink and axis in attention.sink.axes] or free[:1])


def is_compression(tracer: Tracer, writes: Writes, attention: SoftmaxAttention, latent: Latent, roles: Roles) -> bool:
    """Tells MLA from ordinary attention, whose keys and values are also linear in something: the hidden state."""
    if latent.rope is not None:
        return True
    memory, query = storages(latent.rows.node), latent.content.query.node
    if not memory.isdisjoint(storages(query) | projected_from([query])) and (latent.keys or latent.values):
        return False
    if _is_cached(writes, latent.rows, attention.key):
        return bool(roles.heads)
    if latent.keys is None or latent.values is None:
        if op_name(latent.rows.node) in GATHERS:
            return bool(roles.heads)
        has_weights = latent.keys or latent.values or _absorbed_heads(tracer, latent) & set(roles.heads)
        return bool(roles.heads and (has_weights or roles.queries)) and query is not latent.rows.node
    # Cross-attention to a narrow context has a matrix for keys and another for values, and no down-projection.
    matrices = [storages(side.weight[0].matrices[0].node) for side in (latent.keys, latent.values)]
    narrower = (size_of([*roles.heads, *attention.feature]) - latent.width.size).is_positive
    return bool(narrower) and (matrices[0] == matrices[1] or _is_own_projection(latent.rows.node, query))


def _is_cached(writes: Writes, rows: Access, key: tuple[Axis, ...]) -> bool:
    """Whether `rows` are in or from an input that is written, or are an input with further keys joined to it."""
    if op_name(rows.node) in CONCATENATIONS:
        given = arguments(rows.node)
        first = given["tensors"][0]
        # A cache that grows may be joined to another in turn.
        while op_name(origin(first)) in CONCATENATIONS:
            first = arguments(origin(first))["tensors"][0]
        return not rows.index[given["dim"]].axes.isdisjoint(key) and _is_state(first)
    # The tracer stops where gathered pages are flattened into keys.
    source = origin(rows.node)
    held = source.all_input_nodes[0] if op_name(source) in GATHERS else rows.node
    return bool(writes.to(held)) and _is_state(held)


def _is_state(node: fx.Node) -> bool:
    root = aliases(node)[0]
    return root.op == "placeholder" and not root.meta["val"].requires_grad


def _is_own_projection(latent: fx.Node, query: fx.Node) -> bool:
    """Whether the latent is projected from what the queries are, directly or through a latent of their own."""
    sources = projected_from([latent])
    return not sources.isdisjoint(projected_from([query], steps=2))

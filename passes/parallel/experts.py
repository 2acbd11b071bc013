"""Recognises the arithmetic of routed and shared experts, in any layout of their weights.

Between the router and the weighted sum every tensor has one row for each pair of a token and one of its experts.
The `batched_mm` form keeps the pairs in order and gathers a weight matrix for each. The `grouped_mm` form sorts
them by expert, and undoes the sort before the sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from ..analysis.access import Access, Axis, Index, size_of
from ..analysis.contraction import as_contraction, summand
from ..analysis.tracer import Tracer
from ..graph import Decline, arguments, is_tensor, number, op_name, shape, value

Axes = tuple[Axis, ...]
_GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
_ALLOCATIONS = ("empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros")


class NotExperts(Exception):
    """The sum has nothing to do with experts, so there is nothing to report."""


def is_grouped_product(node: fx.Node) -> bool:
    return node.op == "call_function" and hasattr(node.target, "namespace") and node.target.name() in _GROUPED  # type: ignore[union-attr]


class Projection(NamedTuple):
    source: Access
    weight: Access
    depth: Axes


@dataclass
class Mlp:
    """`down(activation(gate(source)) * up(source))`. The accesses run over the axes `size` and `width`."""

    source: Access
    gate: Access
    up: Access
    down: Access
    size: Axes
    width: Axes
    activation: str
    limit: float | None


def parse_mlp(tracer: Tracer, down: Projection, size: Axes, project: Callable[[Access, Axes], Projection]) -> Mlp:
    product = tracer.look(down.source)
    if tracer.computed_by(product) != "mul" or not all(map(is_tensor, product.node.args)):
        raise Decline("the input of its down projection is not an activated gate times an up projection")
    factors = [tracer.look(tracer.argument(product, factor)) for factor in product.node.args]
    gate, up = sorted(factors, key=lambda factor: _activation(tracer, factor) is None)
    activation = _activation(tracer, gate)
    if activation is None:
        raise Decline("its activation is not SiLU, GELU or ReLU")
    gate, gate_range = _unclamped(tracer, tracer.argument(gate, gate.node.args[0]))
    up, up_range = _unclamped(tracer, up)
    limit = gate_range[1]
    if gate_range[0] is not None or up_range != (limit and -limit, limit) or not (limit is None or 0 < limit < 1e38):
        raise Decline("it clamps its gate and up projections in a way that the op does not")
    parts = [project(part, down.depth) for part in (gate, up)]
    if any(len(part.depth) != 1 or size_of(part.depth) != size_of(size) for part in parts):
        raise Decline("its input and output differ in size")
    renamed = [[a.substitute({part.depth[0]: Index.over(size)}) for a in part[:2]] for part in parts]
    (source, gate_weight), (up_source, up_weight) = renamed
    if tracer.look(source) != tracer.look(up_source):
        raise Decline("its gate and up projections read different inputs")
    return Mlp(source, gate_weight, up_weight, down.weight, size, down.depth, activation, limit)


def _activation(tracer: Tracer, access: Access) -> str | None:
    name = tracer.computed_by(access)
    if name == "gelu":
        return "gelu_tanh" if arguments(access.node)["approximate"] == "tanh" else name
    return name if name in ("silu", "relu") else None


def _unclamped(tracer: Tracer, access: Access) -> tuple[Access, tuple[float | None, float | None]]:
    access = tracer.look(access)
    if tracer.computed_by(access) not in ("clamp", "clamp_max", "clip"):
        return access, (None, None)
    bounds = [arguments(access.node).get(name) for name in ("min", "max")]
    low, high = (None if bound is None else tracer.constant(bound) for bound in bounds)
    if [low, high].count(None) != bounds.count(None):
        raise Decline("it clamps to a tensor")
    return tracer.argument(access, access.node.args[0]), (low, high)


def parse_shared(tracer: Tracer, result: fx.Node, routed: "RoutedExperts") -> Mlp:
    """An MLP that reads the routed experts' tokens, and whose result `[..., hidden size]` is in the same order."""
    access, (*leading, size) = tracer.whole(result)
    tokens = [axis for axes in leading for axis in axes]

    def project(output: Access, features: Axes) -> Projection:
        product = as_contraction(tracer, output)
        operands = product and product.ordered_by(features)
        if not product or not operands or operands[0].varies_along(tokens):
            raise Decline("the other term is not an MLP without biases")
        return Projection(operands[1], operands[0], product.summed)

    mlp = parse_mlp(tracer, project(access, size), size, project)
    renaming = dict.fromkeys(routed.tokens, Index.over(tokens)) | dict.fromkeys(routed.mlp.size, Index.over(size))
    same_size = size_of(size) == size_of(routed.mlp.size)
    if not same_size or tracer.look(routed.mlp.source.substitute(renaming)) != tracer.look(mlp.source):
        raise Decline("the other term reads other tokens")
    if mlp.activation != routed.mlp.activation or mlp.limit is not None:
        raise Decline("the other term has another activation")
    return mlp


class RoutedExperts:
    """What the weighted sum `total` computes. `ids` and `weights` run over the axes `tokens` and `slots`."""

    def __init__(self, tracer: Tracer, total: fx.Node) -> None:
        self.tracer = tracer
        access, dims = tracer.whole(total)
        if len(dims) != 2 or not dims[1] or value(total.all_input_nodes[0]).ndim != 3 or not tracer.is_stable(total):
            raise NotExperts
        self.tokens, size = dims
        terms, self.slots = summand(tracer, access)
        self.spent: list[fx.Node] = []  # nodes that only look impure, and die with the pattern
        self.experts: Axes = ()
        self._pair = self._row = Index.over([*self.tokens, *self.slots])
        self._order: fx.Node | None = None
        self._ids: list[Access] = []
        self._factors: list[Access] = []
        self._masks: list[Access] = []

        product = self._peel(terms, size)
        if not self._is_expert_product(product, size):
            raise NotExperts
        down = self._project(product, size)
        self.mlp = parse_mlp(tracer, down, size, self._project)
        self.mlp.source = self._token_rows(self.mlp.source)
        self.ids = self._ids[0]
        if any(ids != self.ids for ids in self._ids) or not self.ids.axes <= self._pair.axes:
            raise Decline("its projections use different experts")
        if len(self._factors) != 1:
            raise Decline("its outputs are not weighted exactly once")
        self.weights = self._in_pair_order(self._factors[0])
        if not all(map(self._marks_absent_experts, self._masks)):
            raise Decline("it masks rows other than those without an expert")

    @property
    def is_sorted(self) -> bool:
        return self._order is not None

    def _peel(self, access: Access, features: Axes | None = None) -> Access:
        """Steps back over masked rows and, given the output's `features`, over the weighting and the unsort."""
        tracer = self.tracer
        while True:
            access = tracer.look(access)
            name, inputs = tracer.computed_by(access), access.node.args
            if name == "masked_fill" and tracer.constant(tracer.argument(access, inputs[2])) == 0:
                self._masks.append(tracer.argument(access, inputs[1]))
                access = tracer.argument(access, inputs[0])
            elif features is None:
                return access
            elif name == "mul" and all(map(is_tensor, inputs)):
                rows, factor = (tracer.look(tracer.argument(access, operand)) for operand in inputs)
                rows, factor = (factor, rows) if factor.varies_along(features) else (rows, factor)
                if factor.varies_along(features):
                    return access
                self._factors.append(factor)
                access = rows
            elif self._order is None and (unsorted := self._unsorted(access)):
                self._order, in_order = unsorted
                self._row = Index.over(tracer.axes("sorted", shape(in_order)[0]))
                access = Access(in_order, (self._row, *access.index[1:]))
            else:
                return access

    def _unsorted(self, access: Access) -> tuple[fx.Node, fx.Node] | None:
        """`order` and `rows`, where `access` is row `pair` of a tensor with `tensor[order] = rows`."""
        if len(access.index) != 2 or access.index[0] != self._pair:
            return None
        if scattered := self._scattered(access.node):
            return scattered
        gathered = self._gathered(access)
        inverse = gathered and self.tracer.look(gathered[1])
        if not gathered or not inverse or inverse.index != (self._pair,):
            return None
        if (sorted_values := self._sorted_by(inverse.node)) is not None:
            return sorted_values, gathered[0]
        scattered = self._scattered(inverse.node)
        if scattered is None:
            return None
        counts_up = self.tracer.as_range(self.tracer.operand(inverse.index, scattered[1])) == self._pair
        return (scattered[0], gathered[0]) if counts_up else None

    def _scattered(self, node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
        name = op_name(node).removesuffix("_")
        if name not in ("index_copy", "index_put") or not self.tracer.is_stable(node):
            return None
        given = arguments(node)
        indices, rows = (
            (given["indices"], given["values"]) if name == "index_put" else ([given["index"]], given["source"])
        )
        fresh = op_name(given["self"]) in _ALLOCATIONS and len(given["self"].users) == 1
        if not fresh or len(indices) != 1 or given.get("dim") or given.get("accumulate"):
            return None
        # Assigning to a single element drops its dimension.
        if shape(rows) != shape(node) and shape(node) != (1,):
            return None
        self.spent.append(node)
        return indices[0], rows

    def _gathered(self, access: Access) -> tuple[fx.Node, Access] | None:
        """`table` and the index, where `access` is in `table[index]` for a one-dimensional index."""
        name = self.tracer.computed_by(access)
        if name not in ("index", "index_select"):
            return None
        given = arguments(access.node)
        indices = given["indices"] if name == "index" else [given["index"]]
        if len(indices) != 1 or given.get("dim") or value(indices[0]).ndim != 1 or value(indices[0]).itemsize < 4:
            return None
        return given["self"], Access(indices[0], access.index[:1])

    def _sorted_by(self, order: fx.Node, result: int = 1) -> fx.Node | None:
        """What was sorted, ascending, to give the permutation `order` or, with `result` 0, these values."""
        sort: Any = order
        if op_name(order) == "getitem" and order.args[1] == result:
            sort = order.args[0]
        if op_name(sort) != ("argsort" if sort is order and result else "sort") or arguments(sort)["descending"]:
            return None
        stable = self.tracer.is_stable(sort) and self.tracer.is_stable(order)
        return sort.args[0] if stable and value(order).ndim == 1 else None

    def _is_expert_product(self, access: Access, features: Axes) -> bool:
        if is_grouped_product(access.node):
            return True
        product = as_contraction(self.tracer, access)
        operands = product and product.ordered_by(features)
        return bool(operands and len(operands[0].index) == 3 and self._gathered(operands[0]))

    def _project(self, access: Access, features: Axes) -> Projection:
        access = self._peel(access)
        if not self._is_expert_product(access, features):
            raise Decline("its projections have biases, or are not all per expert")
        if is_grouped_product(access.node) != self.is_sorted:
            raise Decline("its rows are not put back in order before the sum")
        source, weight, index, depth = self._grouped(access) if self.is_sorted else self._batched(access, features)
        experts = self.tracer.axes("experts", shape(weight)[0])
        if len(self._ids) > 1 and size_of(experts) != size_of(self.experts):
            raise Decline("its projections have different numbers of experts")
        self.experts = experts
        return Projection(self._peel(source), Access(weight, (Index.over(experts), *index)), depth)

    def _batched(self, access: Access, features: Axes) -> tuple[Access, fx.Node, tuple[Index, ...], Axes]:
        product: Any = as_contraction(self.tracer, access)
        matrices, source = product.ordered_by(features)
        weight, ids = self._gathered(matrices)  # type: ignore[misc]
        self._ids.append(self.tracer.look(ids))
        return source, weight, matrices.index[1:], product.summed

    def _grouped(self, access: Access) -> tuple[Access, fx.Node, tuple[Index, ...], Axes]:
        assert self._order is not None
        rows, weight, offsets, *options = arguments(access.node).values()
        ids = self._sorted_by(self._order)
        plain = value(rows).ndim == 2 and value(weight).ndim == 3 and not any(options) and offsets is not None
        if not plain or access.index[0] != self._row or not self.tracer.is_stable(access.node):
            raise Decline("its grouped product is not of rows by one matrix an expert")
        if ids is None or not self.tracer.prover.equal(shape(ids)[0], size_of(self._pair.axes)):
            raise Decline("its rows are not sorted by expert")
        self._ids.append(self.tracer.look(Access(ids, (self._pair,))))
        if not self._counts_pairs(offsets, shape(weight)[0]):
            raise Decline("its offsets are not the running count of each expert's rows")
        self.spent.append(access.node)
        depth = self.tracer.axes(f"{access.node.name}:depth", shape(rows)[1])
        return Access(rows, (self._row, Index.over(depth))), weight, (Index.over(depth), access.index[1]), depth

    def _counts_pairs(self, offsets: fx.Node, experts: Any) -> bool:
        running = self._uncast(offsets)
        if op_name(running) != "cumsum" or not self.tracer.is_stable(running):
            return False
        counts = self._uncast(running.all_input_nodes[0])
        if op_name(counts) != "histc" or not self.tracer.is_stable(counts):
            return False
        given = arguments(counts)
        counted = self._uncast(given["self"])
        ids = self._sorted_by(counted, result=0) or counted
        one_bin_each = [number(given[name]) for name in ("bins", "min", "max")] == [experts, 0, experts - 1]
        return one_bin_each and shape(ids) == shape(self._order) and self._is_ids(Access(ids, (self._pair,)))  # type: ignore[arg-type]

    def _uncast(self, node: fx.Node) -> fx.Node:
        """Ids and counts are small enough to survive a cast to any dtype of 32 bits."""
        while op_name(node) in ("to", "_to_copy") and value(node).itemsize >= 4 and self.tracer.is_stable(node):
            node = node.all_input_nodes[0]
        return node

    def _is_ids(self, access: Access) -> bool:
        return self.tracer.look(access) == self._ids[0]

    def _in_pair_order(self, access: Access) -> Access:
        """A value for each row, which may be in sorted order, as a value for each pair."""
        access = self.tracer.look(access)
        if not self.is_sorted or (self._row.axes and not access.varies_along(self._row.axes)):
            return access
        if access.index == (self._row,) and (values := self._sorted_by(access.node, result=0)) is not None:
            return Access(values, (self._pair,))
        gathered = self._gathered(access)
        if gathered and len(access.index) == 1 and self._is_order(gathered[1]):
            return Access(gathered[0], (self._pair,))
        if not self._row.axes:
            return access
        raise Decline("its weights are not in the order of its rows")

    def _is_order(self, access: Access) -> bool:
        return self._order is not None and self.tracer.look(access) == Access(self._order, (self._row,))

    def _marks_absent_experts(self, mask: Access) -> bool:
        mask = self.tracer.look(mask)
        if self.tracer.computed_by(mask) != "ge" or is_tensor(mask.node.args[1]):
            return False
        ids = self._in_pair_order(self.tracer.argument(mask, mask.node.args[0]))
        return number(mask.node.args[1]) == size_of(self.experts) and self._is_ids(ids)

    def _token_rows(self, source: Access) -> Access:
        """The first projection's input, with one row a token."""
        tracer, top_k = self.tracer, size_of(self.slots)
        source = tracer.look(source)
        if self.is_sorted and (gathered := self._gathered(source)):
            token = tracer.look(gathered[1])
            name = tracer.computed_by(token)
            if name in ("floor_divide", "__floordiv__") or (name == "div" and token.node.kwargs.get("rounding_mode")):
                order, divisor = (tracer.argument(token, argument) for argument in token.node.args)
                if not isinstance(divisor, Access) and number(divisor) == top_k and self._is_order(order):
                    source = Access(gathered[0], (Index.over(self.tokens), *source.index[1:]))
        if not source.axes <= {*self.tokens, *self.mlp.size}:
            raise Decline("a token's experts read different inputs")
        return source

"""Recognises routed experts: which rows meet which expert's weights, and how the results are summed.

Between the router and the weighted sum every tensor has one row for each pair of a token and one of its experts.
The `batched_mm` form keeps the pairs in order and gathers a weight matrix for each. The `grouped_mm` form sorts
them by expert, and undoes the sort before the sum.
"""

from typing import Any

from torch import fx

from ..analysis.access import Access, Index, size_of
from ..analysis.contraction import as_contraction, summand
from ..analysis.tracer import Tracer
from ..effects import GROUPED_PRODUCTS
from ..graph import Decline, arguments, is_tensor, number, op_name, shape, value
from . import permutations
from .mlps import Axes, MlpProjection, parse_mlp


class NotExperts(Exception):
    """The sum has nothing to do with experts, so there is nothing to report."""


def is_grouped_product(node: fx.Node) -> bool:
    return str(node.target) in GROUPED_PRODUCTS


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
        self.wraps = True  # whether every lookup of weights counts a negative id from the end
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
        gathered = permutations.gathered(self.tracer, access)
        inverse = gathered and self.tracer.look(gathered[1])
        if not gathered or not inverse or inverse.index != (self._pair,):
            return None
        if (sorted_values := permutations.sorted_by(self.tracer, inverse.node)) is not None:
            return sorted_values, gathered[0]
        scattered = self._scattered(inverse.node)
        if scattered is None:
            return None
        counts_up = self.tracer.as_range(self.tracer.operand(inverse.index, scattered[1])) == self._pair
        return (scattered[0], gathered[0]) if counts_up else None

    def _scattered(self, node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
        if found := permutations.scattered(self.tracer, node):
            self.spent.append(node)
        return found

    def _is_expert_product(self, access: Access, features: Axes) -> bool:
        if is_grouped_product(access.node):
            return True
        product = as_contraction(self.tracer, access)
        operands = product and product.ordered_by(features)
        return bool(operands and len(operands[0].index) == 3 and permutations.gathered(self.tracer, operands[0]))

    def _project(self, access: Access, features: Axes) -> MlpProjection:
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
        return MlpProjection(self._peel(source), Access(weight, (Index.over(experts), *index)), depth)

    def _batched(self, access: Access, features: Axes) -> tuple[Access, fx.Node, tuple[Index, ...], Axes]:
        product: Any = as_contraction(self.tracer, access)
        matrices, source = product.ordered_by(features)
        weight, ids = permutations.gathered(self.tracer, matrices)  # type: ignore[misc]
        self._ids.append(self.tracer.look(ids))
        self.wraps &= op_name(matrices.node) == "index"
        return source, weight, matrices.index[1:], product.summed

    def _grouped(self, access: Access) -> tuple[Access, fx.Node, tuple[Index, ...], Axes]:
        assert self._order is not None
        rows, weight, offsets, *options = arguments(access.node).values()
        ids = permutations.sorted_by(self.tracer, self._order)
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
        running = permutations.uncast(self.tracer, offsets)
        if op_name(running) != "cumsum" or not self.tracer.is_stable(running):
            return False
        counts = permutations.uncast(self.tracer, running.all_input_nodes[0])
        if op_name(counts) != "histc" or not self.tracer.is_stable(counts):
            return False
        given = arguments(counts)
        counted = permutations.uncast(self.tracer, given["self"])
        ids = permutations.sorted_by(self.tracer, counted, result=0) or counted
        one_bin_each = [number(given[name]) for name in ("bins", "min", "max")] == [experts, 0, experts - 1]
        return one_bin_each and shape(ids) == shape(self._order) and self._is_ids(Access(ids, (self._pair,)))  # type: ignore[arg-type]

    def _is_ids(self, access: Access) -> bool:
        return self.tracer.look(access) == self._ids[0]

    def _in_pair_order(self, access: Access) -> Access:
        """A value for each row, which may be in sorted order, as a value for each pair."""
        access = self.tracer.look(access)
        if not self.is_sorted or (self._row.axes and not access.varies_along(self._row.axes)):
            return access
        if (
            access.index == (self._row,)
            and (values := permutations.sorted_by(self.tracer, access.node, result=0)) is not None
        ):
            return Access(values, (self._pair,))
        gathered = permutations.gathered(self.tracer, access)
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
        if self.is_sorted and (gathered := permutations.gathered(self.tracer, source)):
            token = tracer.look(gathered[1])
            name = tracer.computed_by(token)
            if name in ("floor_divide", "__floordiv__") or (name == "div" and token.node.kwargs.get("rounding_mode")):
                order, divisor = (tracer.argument(token, argument) for argument in token.node.args)
                if not isinstance(divisor, Access) and number(divisor) == top_k and self._is_order(order):
                    source = Access(gathered[0], (Index.over(self.tokens), *source.index[1:]))
        if not source.axes <= {*self.tokens, *self.mlp.size}:
            raise Decline("a token's experts read different inputs")
        return source

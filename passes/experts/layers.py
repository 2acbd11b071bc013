"""Recognises routed experts: a gather of weights or of rows, a gated MLP, and a weighted combination by token.

Between the router and the combination every tensor has one row for each pair of a token and one of its experts. Either
each row looks up its expert's weights, or the rows are sorted by expert and go through grouped products.
"""

from typing import Any

from torch import fx

from ...ir.checks import FLOATS
from ..analysis.access import Access, Index, size_of
from ..analysis.conditions import Condition, as_replaced
from ..analysis.contraction import as_contraction, is_plain_sum, summand
from ..analysis.gathers import Gather, parse_gather
from ..analysis.scatters import Scatter, parse_scatter
from ..analysis.tracer import Tracer
from ..effects import GROUPED_PRODUCTS
from ..graph import Decline, arguments, is_tensor, number, shape, value
from .counts import Beyond, counts_rows
from .mlps import Axes, Factors, MlpProjection, factors_of, parse_mlp
from .permutations import PairRows, order_behind, unsorted


class NotExperts(Exception):
    """The sum has nothing to do with experts, so there is nothing to report."""


def is_grouped_product(node: fx.Node) -> bool:
    return str(node.target) in GROUPED_PRODUCTS


class RoutedExperts:
    """What the combination `total` computes. `ids` and `weights` run over the axes `tokens` and `slots`.

    Each row is weighted by `weights`, by the `further_weights` and by the number `factor`.
    """

    def __init__(self, tracer: Tracer, total: fx.Node) -> None:
        self.tracer, self._rows = tracer, PairRows(tracer)
        access, dims = tracer.whole(total)
        axes = [axis for dim in dims for axis in dim]
        if not axes or not tracer.is_stable(total):
            raise NotExperts
        self.tokens: Axes = tuple(axes[:-1])
        self.slots: Axes = ()
        self.experts: Axes = ()
        self.spent: list[fx.Node] = []  # nodes that only look impure, and die with the pattern
        self.base: Access | float = 0.0  # what the rows are added to
        self.beyond = Beyond.SKIPPED
        self.wraps = True  # whether every lookup of weights counts a negative id from the end
        self.factor = 1.0
        self._ids: list[Access] = []
        self._weights: list[Access] = []
        self._masks: list[Condition] = []

        size = (axes[-1],)
        down = self._combination(access, size)
        try:
            self.mlp = parse_mlp(tracer, down, size, self._project)
        except Decline:
            # One product of looked-up rows, as in paged attention, is no sign of experts. Nor is a sum over one lookup.
            is_routed = self._weights and (not self.slots or self._ids[0].varies_along(self.slots))
            if not (is_routed or self.is_grouped):
                raise NotExperts from None
            raise
        self._weigh(self.mlp.row_factors)
        self.mlp.source = self._rows.by_pair(self.mlp.source)
        if not self.mlp.source.axes <= {*self.tokens, *size}:
            raise Decline("a token's experts read different inputs")
        self.ids = self._ids[0]
        if any(ids != self.ids for ids in self._ids) or not self.ids.axes <= {*self.tokens, *self.slots}:
            raise Decline("its projections use different experts")
        if not self._weights:
            raise Decline("its outputs are not weighted by the router")
        self.weights, *self.further_weights = [part for weight in self._weights for part in self._by_pair(weight)]
        if not all(map(self._marks_absent_experts, self._masks)):
            raise Decline("it masks rows other than those without an expert")
        if self._masks and self.beyond is Beyond.LAST:
            self.beyond = Beyond.SKIPPED

    @property
    def is_grouped(self) -> bool:
        return bool(self.spent)

    @property
    def _pairs(self) -> list[Index]:
        """The ways to number the pairs."""
        return [Index.over([*self.tokens, *self.slots]), Index.over([*self.slots, *self.tokens])]

    def _combination(self, total: Access, size: Axes) -> MlpProjection:
        """Steps back from the result to the down projection."""
        tracer = self.tracer
        if tracer.computed_by(total) == "sum":
            if not is_plain_sum(tracer, total):
                raise NotExperts
            terms, self.slots = summand(tracer, total)
        elif (scatter := parse_scatter(tracer, total)) is not None:
            terms = self._added_by_token(scatter)
        else:
            product = as_contraction(tracer, total)
            if product is None or (sides := product.ordered_by(size)) is None:
                raise NotExperts
            if (lookup := self._lookup(sides[0])) is not None:
                # One product takes the rows down and adds up a token's.
                self.slots = tuple(axis for axis in product.summed if axis not in lookup.pool.axes)
                if not self.slots:
                    raise NotExperts
                return self._looked_up(product, size)
            terms, self.slots = sides[0], product.summed
            self._weights.append(sides[1])
        product_access = self._peel(terms, size)
        if not self._is_expert_product(product_access, size):
            raise NotExperts
        return self._project(product_access, size)

    def _added_by_token(self, scatter: Scatter) -> Access:
        tracer, token = self.tracer, Index.over(self.tokens)
        top_k = tracer.prover.quotient(size_of(scatter.place), size_of(self.tokens))
        if scatter.combination != "sum" or scatter.position != token or top_k is None or len(scatter.place) > 1:
            raise NotExperts
        if not isinstance(scatter.source, Access) or scatter.size is None:
            raise NotExperts
        self.base, self.slots = scatter.base, tracer.axes("slots", top_k)
        order = order_behind(tracer, scatter.indices.node, scatter.place)
        for pair in self._pairs:
            self._rows = PairRows(tracer, pair, Index.over(scatter.place), order) if order else PairRows(tracer)
            renaming = {} if order else dict.fromkeys(scatter.place, pair)
            if self._rows.number(scatter.indices.substitute(renaming)) == token:
                return scatter.source.substitute(renaming)
        raise NotExperts

    def _peel(self, access: Access, features: Axes | None = None) -> Access:
        """Steps back over masked rows and, given the output's `features`, over the weighting and the unsort."""
        tracer = self.tracer
        while True:
            access = tracer.look(access)
            if (replaced := as_replaced(tracer, access)) is not None and replaced[2] == 0:
                access = replaced[0]
                self._masks.append(replaced[1])
            elif features is None:
                return access
            elif len((factors := factors_of(tracer, access, features)).varying) == 1 and factors.varying != [access]:
                self._weigh(factors)
                access = factors.varying[0]
            elif self._rows.order is None and (found := unsorted(tracer, access, self._pairs)):
                self._rows, access = found
            else:
                return access

    def _weigh(self, factors: Factors) -> None:
        self.factor *= factors.number
        self._weights += factors.constant

    def _lookup(self, matrices: Access) -> Gather | None:
        gather = parse_gather(self.tracer, matrices)
        is_lookup = gather and len(gather.addresses) == 1 and gather.pool.dtype in FLOATS
        return gather if gather and is_lookup and len(gather.pool.axes - {*self.tokens, *self.slots}) > 1 else None

    def _is_expert_product(self, access: Access, features: Axes) -> bool:
        if is_grouped_product(access.node):
            return True
        product = as_contraction(self.tracer, access)
        operands = product and product.ordered_by(features)
        return bool(operands and self._lookup(operands[0]))

    def _project(self, access: Access, features: Axes) -> MlpProjection:
        access = self._peel(access)
        if not self._is_expert_product(access, features):
            raise Decline("its projections have biases, or are not all per expert")
        if self._ids and is_grouped_product(access.node) != self.is_grouped:
            raise Decline("only some of its products are grouped")
        if is_grouped_product(access.node):
            return self._grouped(access)
        return self._looked_up(as_contraction(self.tracer, access), features)

    def _looked_up(self, product: Any, features: Axes) -> MlpProjection:
        matrices, source = product.ordered_by(features)
        lookup: Any = self._lookup(matrices)
        ((dim, ids),) = lookup.addresses.items()
        depth = tuple(axis for axis in product.summed if axis not in self.slots)
        if not lookup.pool.axes <= {*features, *depth}:
            raise Decline("their weights differ by token")
        self._ids.append(self._rows.by_pair(ids))
        self.wraps &= lookup.wrap
        self.beyond = Beyond.REJECTED
        return self._projection(source, lookup.pool, dim, depth)

    def _grouped(self, access: Access) -> MlpProjection:
        rows, weight, offsets, *options = arguments(access.node).values()
        if self._rows.order is None:
            raise Decline("its rows are not sorted by expert and put back in order, within one graph")
        plain = value(rows).ndim == 2 and value(weight).ndim == 3 and not any(options) and offsets is not None
        if not plain or access.index[0] != self._rows.row or not self.tracer.is_stable(access.node):
            raise Decline("its grouped product is not of rows by one matrix an expert")
        beyond = counts_rows(self._rows, offsets, shape(weight)[0])
        if beyond is None or (self._ids and beyond is not self.beyond):
            raise Decline("its offsets are not the running count of each expert's rows")
        self._ids.append(self._rows.sorted_ids)
        self.beyond, self.wraps = beyond, False
        self.spent.append(access.node)
        depth = self.tracer.axes(f"{access.node.name}:depth", shape(rows)[1])
        matrix = Access(weight, (Index(), Index.over(depth), access.index[1]))
        return self._projection(Access(rows, (self._rows.row, Index.over(depth))), matrix, 0, depth)

    def _projection(self, source: Access, matrix: Access, dim: int, depth: Axes) -> MlpProjection:
        experts = self.tracer.axes("experts", shape(matrix.node)[dim])
        if len(self._ids) > 1 and size_of(experts) != size_of(self.experts):
            raise Decline("its projections have different numbers of experts")
        self.experts = experts
        return MlpProjection(self._peel(source), matrix.at(dim, Index.over(experts)), depth)

    def _by_pair(self, weight: Access) -> list[Access]:
        """A value for each row, which may be in sorted order, as factors for each pair."""
        pairs, weight = {*self.tokens, *self.slots}, self._rows.by_pair(weight)
        if weight.axes <= pairs:
            return [weight]
        factors = factors_of(self.tracer, weight, tuple(weight.axes - pairs))
        parts = [self._rows.by_pair(part) for part in factors.varying + factors.constant]
        if not all(part.axes <= pairs for part in parts):
            raise Decline("its weights are not in the order of its rows")
        self.factor *= factors.number
        return parts

    def _marks_absent_experts(self, kept: Condition) -> bool:
        test = self.tracer.look(kept.access)
        if self.tracer.computed_by(test) != ("lt" if kept.truth else "ge") or is_tensor(test.node.args[1]):
            return False
        ids = self._rows.by_pair(self.tracer.argument(test, test.node.args[0]))
        return number(test.node.args[1]) == size_of(self.experts) and ids == self.ids

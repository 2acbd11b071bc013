"""Recognises softmax attention of any kind, written with SDPA or spelt out."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from ..graph import Decline, arguments, descendants, number, only_feeds, op_name, shape, value
from .access import Access, Axis, Index, size_of
from .arithmetic import look_exactly
from .conditions import Condition, as_zeroed, conjuncts
from .contraction import CONTRACTIONS, Contraction, as_contraction
from .materialise import Group, Materialiser
from .scores import Product, Scores, parse_mask, parse_scores
from .tracer import Tracer
from .views import PADS, VIEWS

SDPA = "scaled_dot_product_attention"
_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax", "special_softmax")
# Subtracting a larger constant costs the scores some of their precision.
_MOST_SHIFT = 1e3


@dataclass
class SoftmaxAttention:
    """`result[rows, feature] = sum over key of softmax(scores)[rows, key] * value[key, feature]`."""

    dims: list[tuple[Axis, ...]]  # of the result
    key: tuple[Axis, ...]
    feature: tuple[Axis, ...]
    scores: Scores
    value: Access
    last_key: Index | None = None  # SDPA's is_causal
    sink: Access | None = None
    constant_sink: float | None = None  # beside `sink`, as a floor under the maximum gives
    not_zeroed: tuple[Condition, ...] = ()  # where the weights are kept after the softmax
    rows_kept: tuple[Condition, ...] = ()  # the same, for conditions that hold for a whole row or not at all
    clears_nan: bool = False

    @property
    def rows(self) -> list[Axis]:
        return [axis for dim in self.dims for axis in dim if axis not in self.feature]

    def emit_sink(self, build: Materialiser, *groups: Group, broadcast: bool = False) -> fx.Node:
        assert self.sink is not None
        sink = build.tensor(self.sink, *groups, broadcast=broadcast)
        if self.constant_sink is None:
            return sink
        sink = build.cast(sink, torch.promote_types(value(sink).dtype, torch.float32))
        return build.logaddexp(sink, build.full_like(sink, self.constant_sink))


@dataclass(frozen=True)
class Site:
    """Where an attention may be: the node of its result, and its softmax or SDPA."""

    result: fx.Node
    softmax: fx.Node

    def operands(self) -> tuple[list[fx.Node], list[fx.Node]]:
        """Nodes that lead to the queries and keys, and nodes that lead to the values."""
        if self.result is self.softmax:
            return self.result.all_input_nodes[:2], [arguments(self.result)["value"]]
        weights = {self.softmax, *descendants(self.softmax, _carries_weights)}
        last = [self.result, *(node for node in self.result.all_input_nodes if op_name(node) == "mul")]
        return [self.softmax], [node for user in last for node in user.all_input_nodes if node not in weights]


def _carries_weights(node: fx.Node) -> bool:
    return (
        op_name(node) in VIEWS or op_name(node) in ("mul", "masked_fill", "where", "nan_to_num") or _adds_a_number(node)
    )


def _adds_a_number(node: fx.Node) -> bool:
    return op_name(node) in ("add", "sub", "div") and len(node.all_input_nodes) == 1


def find_sites(graph: fx.Graph) -> Iterator[Site]:
    for node in list(graph.nodes):
        if op_name(node) == SDPA and node.users:
            yield Site(node, node)
        elif op_name(node) in _SOFTMAXES:
            users = descendants(node, _carries_weights)
            yield from (Site(user, node) for user in sorted(users) if op_name(user) in CONTRACTIONS)


def recognise(tracer: Tracer, site: Site) -> SoftmaxAttention:
    return _from_sdpa(tracer, site.result) if site.result is site.softmax else _from_softmax(tracer, site)


def _from_sdpa(tracer: Tracer, node: fx.Node) -> SoftmaxAttention:
    given = arguments(node)
    if given["dropout_p"] != 0:
        raise Decline("it applies dropout; call model.eval()")
    result, dims = tracer.whole(node, refinable=True)
    *leading, query, feature = result.index
    key_count, width = shape(given["key"])[-2:]
    key, summed = tracer.axes("key", key_count), tracer.axes("width", width)

    def operand(name: str, row: Index, column: Index) -> Access:
        index, heads = [*leading, row, column], shape(given[name])[-3:-2]
        if heads not in ((), (1,)) and not tracer.prover.equal(heads[0], shape(node)[-3]):
            # With `enable_gqa`, each run of heads shares a key and a value.
            group = tracer.prover.quotient(shape(node)[-3], heads[0])
            parts = None if group is None else tracer.divide(index[-3], group)
            if parts is None:
                raise Decline("its keys and values are shared by groups of heads whose size is not known")
            index[-3] = parts[0]
        return look_exactly(tracer, tracer.operand(index, given[name]))

    scale = float(width) ** -0.5 if given["scale"] is None and width.is_Integer else tracer.constant(given["scale"])
    if scale is None:
        raise Decline("its scale is not a known number")
    scores = (
        Scores() if given["attn_mask"] is None else parse_mask(tracer, operand("attn_mask", query, Index.over(key)))
    )
    queries, keys = operand("query", query, Index.over(summed)), operand("key", Index.over(key), Index.over(summed))
    scores = dataclasses.replace(
        scores, products=(Product(scale, Contraction(tracer.look(queries), tracer.look(keys), summed)),)
    )
    values = tracer.look(operand("value", Index.over(key), feature))
    return SoftmaxAttention(dims, key, dims[-1], scores, values, query if given["is_causal"] else None)


def _from_softmax(tracer: Tracer, site: Site) -> SoftmaxAttention:
    result, dims = tracer.whole(site.result, refinable=True)
    mixing = as_contraction(tracer, result)
    sides = [(mixing.left, mixing.right), (mixing.right, mixing.left)] if mixing else []
    readings = [(*_before_zeroing(tracer, weights), values) for weights, values in sides]
    found = next((reading for reading in readings if reading[0].node is site.softmax), None)
    if mixing is None or found is None:
        raise Decline("its softmax weights are changed, by dropout or otherwise, before they meet the values")
    if not only_feeds(site.softmax, site.result):
        raise Decline("its softmax weights are used elsewhere too, as with output_attentions=True")
    weights, zeroing, clears_nan, values = found
    if not tracer.computed_by(weights):
        raise Decline("its scores or weights are overwritten before they meet the values")

    key, given = mixing.summed, arguments(site.softmax)
    dim = given["dim"] % len(weights.index)
    along, extra = weights.index[dim], sympy.expand(shape(site.softmax)[dim] - size_of(key))
    if along.terms != Index.over(key).terms or weights.at(dim, Index()).varies_along(key) or extra not in (0, 1, 2):
        raise Decline("its softmax does not run over the keys that the values are summed over")
    if value(site.softmax).dtype.itemsize < min(value(given["self"]).dtype.itemsize, result.dtype.itemsize):
        raise Decline("its softmax rounds to a narrower type than the rest works in")

    # A logit more than there are keys is a sink. It stands before or after them.
    every = tracer.axes("logit", shape(site.softmax)[dim]) if extra else key
    logits = _without_shift(tracer, Access(given["self"], weights.index).at(dim, Index.over(every)), every)
    before = int(along.offset) if along.offset.is_Integer else 0
    places = [sympy.Integer(place) + (size_of(key) if place >= before else 0) for place in range(extra)]
    sinks = [tracer.look(logits.substitute({every[0]: Index(offset=place)})) for place in places]
    constant_sink = tracer.constant(sinks[-1]) if len(sinks) == 2 else None
    if (extra and along.offset != before) or (extra == 2 and constant_sink is None):
        raise Decline("its softmax has more than one sink")
    logits = logits.substitute({every[0]: along}) if extra else logits
    feature = tuple(axis for group in dims for axis in group if axis not in weights.axes)
    scores = parse_scores(tracer, logits, key)
    rows_kept = tuple(condition for condition in zeroing if key and not condition.access.varies_along(key))
    kept = tuple(condition for condition in zeroing if condition not in rows_kept)
    if any(condition not in scores.conditions for condition in kept):
        raise Decline("its softmax weights are zeroed at keys that the softmax has counted")
    sink = next(iter(sinks), None)
    return SoftmaxAttention(dims, key, feature, scores, values, None, sink, constant_sink, kept, rows_kept, clears_nan)


def _before_zeroing(tracer: Tracer, weights: Access) -> tuple[Access, list[Condition], bool]:
    """Models zero the weights of rows that see no key. Also gives where they are kept, and whether NaN is zeroed."""
    if tracer.computed_by(weights) == "nan_to_num" and not arguments(weights.node)["nan"]:
        return tracer.look(tracer.argument(weights, weights.node.args[0])), [], True
    if (zeroed := as_zeroed(tracer, weights)) is not None:
        return tracer.look(zeroed[0]), list(conjuncts(tracer, zeroed[1])), False
    return weights, [], False


def _without_shift(tracer: Tracer, logits: Access, along: tuple[Axis, ...]) -> Access:
    """Subtracting a row's maximum, or the like, does not change a softmax. Any other number might drown the scores."""
    shifted = tracer.look(logits)
    if tracer.computed_by(shifted) not in ("sub", "add") or arguments(shifted.node)["alpha"] != 1:
        return logits
    kept, shift = (tracer.argument(shifted, argument) for argument in shifted.node.args[:2])
    if not isinstance(kept, Access):
        return logits
    if (constant := tracer.constant(shift)) is not None:
        return kept if abs(constant) <= _MOST_SHIFT else logits
    if op_name(shifted.node) == "add" or not isinstance(shift, Access) or tracer.look(shift).varies_along(along):
        return logits
    return kept if shift.node in descendants(tracer.look(kept).node, lambda node: node < shift.node) else logits


def without_padding(tracer: Tracer, attention: SoftmaxAttention) -> SoftmaxAttention:
    """Models pad their values with zeros to the keys' width, which some of SDPA's kernels ask for."""
    values = attention.value
    if tracer.computed_by(values) not in PADS or len(attention.feature) != 1:
        return attention
    given, (feature,) = arguments(values.node), attention.feature
    before, after, *others = map(number, given["pad"])
    plain = given.get("mode", "constant") == "constant" and not given["value"] and not (before or any(others))
    if not plain or values.index[-1] != Index.over([feature]) or feature.size != shape(values.node)[-1]:
        return attention
    if not (after.is_positive and (feature.size - after - 1).is_positive):
        return attention
    narrow = Axis(f"{feature.label}:unpadded", feature.size - after)
    dims = [tuple(narrow if axis == feature else axis for axis in dim) for dim in attention.dims]
    values = tracer.look(values.substitute({feature: Index.over([narrow])}))
    return dataclasses.replace(attention, dims=dims, feature=(narrow,), value=values)

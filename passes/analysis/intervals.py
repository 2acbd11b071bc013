"""Follows pointwise arithmetic on one tensor of integers, whose values are supposed to lie in an interval."""

import functools
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ...ir.checks import INTEGERS
from ...ir.sizes import Prover
from ..graph import Decline, arguments, is_tensor, number, op_name, shape, value

SOURCE = sympy.Symbol("source", integer=True)
_SAME_VALUES = ("reshape", "alias", "contiguous", "to")
_ARITHMETIC = ("add", "sub", "mul", "floor_divide", "remainder", "clamp_min", "clamp_max", "maximum", "minimum")
_CHOICES = ("where", "ge", "lt", "logical_and")


class Interval(NamedTuple):
    exact: sympy.Expr  # in terms of `SOURCE`
    low: sympy.Expr
    high: sympy.Expr


def sole_source(node: fx.Node) -> tuple[fx.Node | None, set[fx.Node]]:
    """The tensor whose elements, in order, give those of `node`, if there is just one. And the nodes on the way."""
    pending, sources, passed = [node], set[fx.Node](), set[fx.Node]()
    while pending:
        if (each := pending.pop()) in passed:
            continue
        passed.add(each)
        operands = [operand for operand in each.all_input_nodes if is_tensor(operand)]
        if op_name(each) in _SAME_VALUES or (
            op_name(each) in (*_ARITHMETIC, *_CHOICES)
            and all(shape(operand) == shape(each) or set(shape(operand)) <= {1} for operand in operands)
        ):
            pending += operands
        elif op_name(each) != "zeros":
            sources.add(each)
    source = sources.pop() if len(sources) == 1 else None
    alike = source is not None and sympy.Mul(*shape(source)) == sympy.Mul(*shape(node))
    return source if alike else None, passed


def interval_of(node: fx.Node, source: fx.Node, low: Any, high: Any, prover: Prover) -> Interval:
    """Declines where a comparison could go either way, or a result could overflow."""

    @functools.cache
    def holds(test: fx.Node) -> bool:
        if op_name(test) in _SAME_VALUES:
            return holds(test.all_input_nodes[0])
        if op_name(test) == "logical_and":
            return all(map(holds, test.all_input_nodes))
        if op_name(test) in ("ge", "lt"):
            a, b = (read(arguments(test)[side]) for side in ("self", "other"))
            if (reaches := prover.at_most(b.high, a.low)) or prover.at_most(a.high + 1, b.low):
                return reaches == (op_name(test) == "ge")
        raise Decline("a condition could go either way")

    @functools.cache
    def read(argument: Any) -> Interval:
        if not is_tensor(argument):
            if not getattr(constant := number(argument), "is_integer", False):
                raise Decline("it computes with other numbers than integers")
            return Interval(constant, constant, constant)
        if value(argument).dtype not in INTEGERS:
            raise Decline("it computes with other numbers than integers")
        result, limits = compute(argument), torch.iinfo(value(argument).dtype)
        if prover.example(result.low) < limits.min or prover.example(result.high) > limits.max:
            raise Decline("it could overflow")
        return result

    def compute(each: fx.Node) -> Interval:
        name, given = op_name(each), list[Any](each.args)
        if each is source:
            return Interval(SOURCE, sympy.sympify(low), sympy.sympify(high))
        if name == "zeros":
            return read(0)
        if name in _SAME_VALUES:
            return read(given[0])
        if name == "where" and len(given) == 3:
            return read(given[1 if holds(given[0]) else 2])
        if name in _ARITHMETIC and len(given) == 2 and not each.kwargs:
            return _combine(name, read(given[0]), read(given[1]), prover)
        raise Decline("it is no plain arithmetic")

    return read(node)


def _combine(name: str, a: Interval, b: Interval, prover: Prover) -> Interval:
    if name == "add":
        return Interval(a.exact + b.exact, a.low + b.low, a.high + b.high)
    if name == "sub":
        return Interval(a.exact - b.exact, a.low - b.high, a.high - b.low)
    if name in ("clamp_min", "maximum", "clamp_max", "minimum"):
        for smaller, larger in ((a, b), (b, a)):
            if prover.at_most(smaller.high, larger.low):
                return larger if name in ("clamp_min", "maximum") else smaller
    elif b.exact.is_Integer and b.exact > 0:
        if name == "mul":
            return Interval(*(each * b.exact for each in a))
        quotient = Interval(*(sympy.floor(each / b.exact) for each in a))
        if name == "floor_divide":
            return quotient
        return Interval(a.exact - b.exact * quotient.exact, sympy.Integer(0), b.exact - 1)
    raise Decline("its operands could lie either way round, or a factor is not a positive number")

"""An einsum of three or more operands becomes a chain of einsums of two, each of which is a contraction."""

import itertools

import torch
from torch import fx

from .analysis.contraction import parse_equation
from .builder import Builder
from .graph import arguments, op_name, value
from .manager import Context


def pair_einsums(graph: fx.Graph, context: Context) -> int:
    matches = 0
    for node in [node for node in graph.nodes if op_name(node) == "einsum"]:
        given = arguments(node)
        if len(given["tensors"]) < 3:
            continue
        subscripts, output = parse_equation(given["equation"])
        build, operands = Builder(node), list(zip(subscripts, given["tensors"], strict=True))
        while len(operands) > 1:
            pairs = itertools.combinations(range(len(operands)), 2)
            ways = [_joined(operands, *pair, output) for pair in pairs]
            # Eager goes from the left, where a scale may be what keeps an fp16 product in range.
            if value(node).dtype == torch.float16 and _is_scaling(operands[0][0], operands[1][0]):
                ways = ways[:1]
            first, second, kept = max(ways, key=lambda way: way[0])[1:]
            (right, other), (left, one) = operands.pop(second), operands[first]
            operands[first] = kept, build.einsum(f"{left},{right}->{kept}", [one, other])
        build.replace(node, operands[0][1])
        matches += 1
    return matches


def _is_scaling(left: str, right: str) -> bool:
    return set(left) <= set(right) or set(right) <= set(left)


def _joined(operands: list[tuple[str, fx.Node]], first: int, second: int, output: str) -> tuple[bool, int, int, str]:
    """Whether the pair sums over an axis of both, unlike an outer product; the pair; its result's subscripts."""
    left, right = operands[first][0], operands[second][0]
    rest = [subscripts for place, (subscripts, _) in enumerate(operands) if place not in (first, second)]
    needed = set(output).union(*rest)
    kept = "".join(dict.fromkeys(letter for letter in left + right if letter.isalpha() and letter in needed))
    sums = any(letter.isalpha() and letter not in needed for letter in set(left) & set(right))
    return sums, first, second, "..." * ("..." in left + right) + kept if rest else output

"""How many rows a fusion should reckon with."""

import math
from collections.abc import Sequence

import sympy
from torch import fx

from ...ir.op import named_arguments
from ...ir.reader import Reader
from ...ir.verifier import nodes_of
from ..graph import shape


class StepSizes:
    """Where every attention has one query for each sequence, a symbolic batch is taken for a small one.

    That only chooses between forms that are right at any size.
    """

    def __init__(self, graph: fx.Graph) -> None:
        queries = [shape(named_arguments(node)["q"]) for node in nodes_of(graph, Reader)]
        is_step = all(sizes[1] == 1 for sizes in queries)
        self._assumed = {symbol: 1 for sizes in queries if is_step for symbol in sizes[0].free_symbols}

    def count(self, sizes: Sequence[sympy.Expr]) -> float:
        """The product of `sizes`, or infinity if that is not known."""
        product = sympy.sympify(math.prod(sizes)).xreplace(self._assumed)
        return int(product) if sympy.sympify(product).is_Integer else math.inf

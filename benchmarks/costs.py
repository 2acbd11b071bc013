"""Fits the prices in `lowering/cost.py`, and checks the forms that they pick: python -m benchmarks.costs"""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch

from latentc.ir import SparseAttention
from latentc.ir.attention import Attention
from latentc.lowering import cost

from . import timing, workloads
from .ops import run

WIDTHS = cost.Widths(workloads.LATENT, 128, workloads.ROPE, 128)
COSTS = {"absorbed": cost.absorbed_cost, "expanded": cost.expanded_cost}


class Shape(NamedTuple):
    queries: int
    heads: int
    keys: int
    sparse: bool = False

    def cost(self, form: str, prices: cost.Prices) -> float:
        sizes = {cost.QUERIES: self.queries, cost.KEYS: self.keys, cost.SELECTED: workloads.TOPK}
        return self.heads * float(COSTS[form](WIDTHS, prices, self.sparse).subs(sizes))

    def attention(self) -> Attention:
        op = workloads.projected(self.queries, self.heads, self.keys)[0]
        if not self.sparse:
            return op
        assert op.key_end is not None
        scores = torch.rand(1, self.queries, self.keys, device="cuda")
        scores.masked_fill_(torch.arange(self.keys, device="cuda") >= op.key_end[..., None], -1)
        indices = scores.topk(workloads.TOPK).indices.sort().values.int()
        return SparseAttention(**vars(op), indices=indices, distinct=True)


SHAPES = [
    *(Shape(queries, 128, 8192) for queries in (64, 128, 256, 384, 512, 1024)),
    *(Shape(queries, 16, 32768) for queries in (128, 256, 384, 1024)),
    *(Shape(tokens, 128, tokens) for tokens in (512, 2048)),
    *(Shape(2048, 128, keys, True) for keys in (4096, 6144, 8192, 16384)),
    *(Shape(tokens, 128, tokens, True) for tokens in (8192, 16384)),
]


def measure(shape: Shape) -> dict[str, float]:
    op = shape.attention()
    forms = {form: dataclasses.replace(op, form=form) for form in COSTS}
    graphs = {form: timing.capture(lambda op=op: run(op)) for form, op in forms.items()}  # type: ignore[misc]
    return timing.side_by_side(graphs, rounds=1)


def report(times: dict[Shape, dict[str, float]]) -> str:
    lines = []
    for shape, forms in times.items():
        picked = min(COSTS, key=lambda form: shape.cost(form, cost.MEASURED))
        figures = ", ".join(f"{form} {microseconds:.0f} us" for form, microseconds in forms.items())
        lines.append(f"{shape}: {figures}; picks {picked}, {forms[picked] / min(forms.values()):.2f}x the best time")
    # Costs are linear in the prices. Each row is divided by its time, so that relative errors count.
    units = [cost.Prices(*row) for row in np.eye(len(cost.EQUAL), dtype=int).tolist()]
    work = [
        [shape.cost(form, unit) / us for unit in units] for shape, forms in times.items() for form, us in forms.items()
    ]
    prices = np.linalg.lstsq(np.array(work), np.ones(len(work)), rcond=None)[0]
    return "\n".join([*lines, f"fitted: {cost.Prices(*(round(1e10 * price) for price in prices))}"])


if __name__ == "__main__":
    print(timing.machine())
    print(report({shape: measure(shape) for shape in SHAPES}))

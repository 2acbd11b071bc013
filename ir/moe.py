"""Routed experts with their reduction across ranks, and that reduction alone."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .checks import FLOATS, INTEGERS, expect, expect_group, expect_one_of, expect_together
from .op import Op, added, define
from .weights import Weight, check_products

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
ALL_GATHER, ALL_TO_ALL = "all_gather", "all_to_all"
METHODS = ("auto", ALL_GATHER, ALL_TO_ALL)
SHARDINGS = ("experts", "partial", "replicated")
Matrices = tuple[Weight, Weight, Weight]


@define
class Moe(Op):
    """For each token, the weighted sum of its experts' outputs plus the shared experts'. The result is fully reduced.

    An expert is `down(activation(gate(x)) * up(x))`. `limit` caps a routed expert's `gate` from above and its `up`
    on both sides. An id that names no expert, such as -1, selects nothing. With `batch_invariant`, the kernels give a
    token the same bits whatever other tokens the call holds; the sum across ranks is not covered.

    With a `weight_format`, the routed experts' weights are codes, and `gate_scales` and so on their scales. So are the
    shared experts' with a `shared_format`.

    group           The name of a process group. The remaining arguments apply only with one, except that
                    `sharding="partial"` without one leaves the sum across ranks to the caller.
    sharding        "experts": rank r holds the r-th run of experts, and `expert_ids` count across all ranks.
                    "partial": each rank's result is one term of the sum, as when every expert is cut by width.
                    "replicated": every rank holds all the experts, and they share the work.
    shared_partial  The shared experts are cut by width. Otherwise every rank holds them whole.
    split_tokens    Each rank brings its own tokens and gets their results. Otherwise all ranks bring all tokens.
    padded_tokens   With `split_tokens`, a bound on every rank's tokens. Without it, the ranks compare their counts.
    method          "auto" asks the group's policy on every call.
    """

    name = counted_as = "moe"
    returns = "Tensor"

    hidden: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    gate_weight: Tensor
    up_weight: Tensor
    down_weight: Tensor
    shared_gate_weight: Tensor | None = None
    shared_up_weight: Tensor | None = None
    shared_down_weight: Tensor | None = None
    activation: str = "silu"
    limit: float | None = None
    group: str = ""
    sharding: str = "experts"
    shared_partial: bool = False
    split_tokens: bool = False
    padded_tokens: int = 0
    method: str = "auto"
    batch_invariant: bool = False
    gate_scales: list[Tensor] | None = added(None)
    up_scales: list[Tensor] | None = added(None)
    down_scales: list[Tensor] | None = added(None)
    weight_format: str = added("")
    shared_gate_scales: list[Tensor] | None = added(None)
    shared_up_scales: list[Tensor] | None = added(None)
    shared_down_scales: list[Tensor] | None = added(None)
    shared_format: str = added("")
    products: str = added("wide")

    @property
    def routed(self) -> Matrices:
        """Gate, up and down."""
        return (
            Weight.of(self.gate_weight, self.gate_scales, self.weight_format),
            Weight.of(self.up_weight, self.up_scales, self.weight_format),
            Weight.of(self.down_weight, self.down_scales, self.weight_format),
        )

    @property
    def shared(self) -> Matrices | None:
        if self.shared_weights is None:
            return None
        gate, up, down = self.shared_weights
        return (
            Weight.of(gate, self.shared_gate_scales, self.shared_format),
            Weight.of(up, self.shared_up_scales, self.shared_format),
            Weight.of(down, self.shared_down_scales, self.shared_format),
        )

    @property
    def matrices(self) -> list[Weight]:
        return [*self.routed, *(self.shared or ())]

    @property
    def shared_weights(self) -> tuple[Tensor, Tensor, Tensor] | None:
        if self.shared_gate_weight is None or self.shared_up_weight is None or self.shared_down_weight is None:
            return None
        return self.shared_gate_weight, self.shared_up_weight, self.shared_down_weight

    def check(self) -> None:
        expect("hidden", self.hidden, ("tokens", "hidden size"), FLOATS)
        tokens, size = self.hidden.shape
        expect("expert_ids", self.expert_ids, (tokens, "k"), INTEGERS)
        expect("expert_weights", self.expert_weights, self.expert_ids.shape, FLOATS)
        self._check_matrices("", self.routed, "experts")
        experts, width, _ = self.gate_weight.shape
        if any(isinstance(count, int) and not count for count in (experts, width, size, self.expert_ids.shape[1])):
            raise ValueError("the number of experts, their width, the hidden size and k must all be positive")
        expect_together(
            shared_gate_weight=self.shared_gate_weight,
            shared_up_weight=self.shared_up_weight,
            shared_down_weight=self.shared_down_weight,
        )
        if shared := self.shared:
            self._check_matrices("shared_", shared)
        check_products(self.products, self.matrices, self.hidden)
        expect_one_of("activation", self.activation, ACTIVATIONS)
        if self.limit is not None and not 0 < self.limit < torch.inf:
            raise ValueError(f"limit is {self.limit}; it must be positive and finite")
        self._check_parallelism()

    def _check_matrices(self, prefix: str, matrices: Matrices, *leading: str) -> None:
        (gate, up, down), size = matrices, self.hidden.shape[1]
        gate.check(f"{prefix}gate_weight", (*leading, "width", size), self.hidden)
        up.check(f"{prefix}up_weight", gate.shape, self.hidden)
        down.check(f"{prefix}down_weight", (*gate.shape[:-2], size, gate.shape[-2]), self.hidden)
        if [level.dtype for level in gate.scales] != [level.dtype for level in up.scales]:
            raise ValueError(f"{prefix}gate_scales and {prefix}up_scales must be of the same types")

    def _check_parallelism(self) -> None:
        expect_one_of("sharding", self.sharding, SHARDINGS)
        expect_one_of("method", self.method, METHODS)
        if not self.group:
            if self.split_tokens or self.shared_partial or self.method != "auto":
                raise ValueError("split_tokens, shared_partial and method need a group")
            return
        expect_group(self.group)
        if self.method == ALL_TO_ALL and self.sharding != "experts":
            raise ValueError('the all-to-all sends tokens to whole experts, so it needs sharding="experts"')
        if self.split_tokens and self.shared_partial:
            raise ValueError("with split_tokens, every rank must hold the shared experts whole")
        tokens = self.hidden.shape[0]
        if isinstance(tokens + self.padded_tokens, int) and self.padded_tokens and self.padded_tokens < tokens:
            raise ValueError(f"padded_tokens is {self.padded_tokens}, but this rank has {tokens} tokens")

    def empty_outputs(self) -> Tensor:
        return self.hidden.new_empty(self.hidden.shape)

    def reference(self) -> Tensor:
        """Of one rank's experts. `lowering/distributed/experts.py` calls it around the exchange."""
        accumulator = torch.promote_types(self.hidden.dtype, torch.float32)
        total = torch.zeros(self.hidden.shape, dtype=accumulator, device=self.device)
        for expert in self.expert_ids.unique().tolist():
            if 0 <= expert < self.gate_weight.shape[0]:
                chosen = self.expert_ids == expert
                tokens = chosen.any(1).nonzero()[:, 0]
                weights = self.expert_weights[tokens].to(accumulator).where(chosen[tokens], 0).sum(1, keepdim=True)
                matrices = [weight[expert] for weight in self.routed]
                total[tokens] += self._expert(self.hidden[tokens], matrices, self.limit) * weights
        if shared := self.shared:
            total += self._expert(self.hidden, shared, None)
        return total.to(self.hidden.dtype)

    def _expert(self, rows: Tensor, matrices: Sequence[Weight], limit: float | None) -> Tensor:
        gate, up = (weight.project(rows, self.products) for weight in matrices[:2])
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return matrices[2].project(ACTIVATIONS[self.activation](gate) * up, self.products)


@define
class ReduceIfNeeded(Op):
    """Finishes an engine's own experts: `routed + shared`, fully reduced, for `[tokens, hidden size]` on every rank.

    `routed` is a partial sum if the group's policy picks the all-gather for this batch, and complete if it picks the
    all-to-all. `shared` is a partial sum under either.
    """

    name = "reduce_if_needed"
    returns = "Tensor"

    routed: Tensor
    shared: Tensor | None
    group: str
    top_k: int

    def check(self) -> None:
        expect("routed", self.routed, ("tokens", "hidden size"), FLOATS)
        expect("shared", self.shared, self.routed.shape, [self.routed.dtype])
        expect_group(self.group)

    def empty_outputs(self) -> Tensor:
        return self.routed.new_empty(self.routed.shape)

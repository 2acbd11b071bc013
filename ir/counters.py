"""Advancing many scalar counters at once."""

from torch import Tensor

from .checks import INTEGERS, expect
from .op import Op, define
from .torch_internals import add_to_each


@define
class AdvanceCounters(Op):
    """Adds `step` to each, in one launch. Inductor 2.11 may run its own `_foreach_add_` before an earlier read."""

    name = "advance_counters"
    returns = "()"
    mutates = ("counters",)

    counters: list[Tensor]
    step: int

    def tensors(self) -> dict[str, Tensor]:
        return {f"counters[{number}]": counter for number, counter in enumerate(self.counters)}

    def check(self) -> None:
        for counter in self.counters:
            expect("counters", counter, (), INTEGERS)

    def reference(self) -> None:
        add_to_each(self.counters, self.step)

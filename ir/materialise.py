"""A copy that Inductor cannot fold back into a view."""

from torch import Tensor

from .op import Op, define


@define
class Materialise(Op):
    name = "materialise"
    returns = "Tensor"

    tensor: Tensor

    def empty_outputs(self) -> Tensor:
        return self.tensor.new_empty(self.tensor.shape)

    def reference(self) -> Tensor:
        return self.empty_outputs().copy_(self.tensor)

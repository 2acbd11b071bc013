"""Modules that hold packed weights, in place of transformers' linear layers and stacked experts."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...ir.weights import Weight, WeightFormat

# A packed parameter holds codes. Its scales and its factor lie beside it, under its name and these.
LEVELS = ("_scales", "_factor")
GATE_UP, DOWN = "gate_up_proj", "down_proj"


@dataclass(frozen=True)
class Packing:
    """How one parameter is stored."""

    format: WeightFormat
    products: str
    code_dtype: torch.dtype
    scale_dtype: torch.dtype
    has_factor: bool
    parts: int = 1  # matrices that were quantised apart, and then joined row after row

    def allocate(self, module: nn.Module, name: str) -> None:
        """Gives a module on the meta device codes and scales in place of its parameter `name`."""
        *matrices, rows, columns = module.get_parameter(name).shape
        block_rows, groups = self.format.blocks(rows // self.parts, columns)

        def empty(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((*matrices, *shape), dtype=dtype, device="meta")

        codes = empty(rows, columns // self.format.columns_in(self.code_dtype), dtype=self.code_dtype)
        setattr(module, name, nn.Parameter(codes, requires_grad=False))
        scales = empty(self.parts * block_rows, groups, dtype=self.scale_dtype)
        # A parallel plan shards parameters as they are read. Few scales are read whole, as a shard may cut their block.
        if self.format.block_rows == 1 and groups > 1:
            module.register_parameter(name + LEVELS[0], nn.Parameter(scales, requires_grad=False))
        else:
            module.register_buffer(name + LEVELS[0], scales)
        if self.has_factor:
            module.register_buffer(name + LEVELS[1], empty(self.parts, 1, dtype=torch.float32))

    def scales(self, module: nn.Module, name: str) -> list[Tensor]:
        return [getattr(module, name + level) for level in LEVELS[: 1 + self.has_factor]]

    def weights(self, module: nn.Module, name: str, parts: int) -> list[Weight]:
        """The parameter as so many runs of rows."""
        tensors = [getattr(module, name), *self.scales(module, name)]
        runs = [tensor.chunk(parts, -2) if tensor.shape[-2] > 1 else [tensor] * parts for tensor in tensors]
        return [Weight(codes, tuple(scales), self.format) for codes, *scales in zip(*runs, strict=True)]

    def in_blocks_within(self, size: int) -> "Packing":
        """For a shard that ends at a multiple of `size`. Both axes shrink alike, so an MLP keeps one format."""
        rows, columns = (block and min(block, size) for block in (self.format.block_rows, self.format.block_columns))
        return dataclasses.replace(self, format=WeightFormat(self.format.code, rows, columns))


class PackedModule(nn.Module):
    # transformers' parallel styles then hand it plain tensors, and its initialisers leave it alone.
    _hf_quantized_needs_local_tp = _is_hf_initialized = True
    packings: dict[str, Packing]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Codes and scales follow `to(device)`, but a cast would change the weight."""
        own = {
            id(tensor)
            for name, packing in self.packings.items()
            for tensor in (getattr(self, name), *packing.scales(self, name))
        }

        def moved(tensor: Tensor) -> Tensor:
            if id(tensor) not in own or not tensor.is_floating_point():
                return fn(tensor)
            return fn(tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])).view(tensor.dtype)

        return super()._apply(moved, recurse)


def _refuse_gradients(rows: Tensor) -> None:
    if torch.is_grad_enabled() and rows.requires_grad:
        raise RuntimeError(
            "packed weights pass no gradients; run the model under torch.no_grad() or torch.inference_mode()"
        )


class PackedLinear(PackedModule, nn.Linear):
    def __init__(self, linear: nn.Linear, packing: Packing) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.bias, self.packings = linear.bias, {"weight": packing}
        self.compute_dtype = linear.weight.dtype  # PEFT gives its adapters this type
        packing.allocate(self, "weight")

    def forward(self, input: Tensor) -> Tensor:
        _refuse_gradients(input)
        packing = self.packings["weight"]
        (out,) = torch.ops.latentc.project(
            input.reshape(-1, input.shape[-1]),
            [self.weight],
            scales=packing.scales(self, "weight"),
            weight_format=str(packing.format),
            products=packing.products,
        )
        out = out.view(*input.shape[:-1], out.shape[-1])
        return out if self.bias is None else out + self.bias

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.packings['weight'].format}"


class PackedExperts(PackedModule):
    def __init__(self, experts: Any, packings: dict[str, Packing], activation: str, limit: float | None) -> None:
        super().__init__()
        self.num_experts, self.packings, self.activation, self.limit = experts.num_experts, packings, activation, limit
        for name, packing in packings.items():
            setattr(self, name, getattr(experts, name))
            packing.allocate(self, name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        _refuse_gradients(hidden_states)
        packing = self.packings[GATE_UP]
        weights = (*packing.weights(self, GATE_UP, 2), *self.packings[DOWN].weights(self, DOWN, 1))
        return torch.ops.latentc.moe(
            hidden_states,
            top_k_index,
            top_k_weights,
            *[weight.codes for weight in weights],
            activation=self.activation,
            limit=self.limit,
            sharding="partial",  # under a parallel plan, transformers sums the ranks' results
            gate_scales=list(weights[0].scales),
            up_scales=list(weights[1].scales),
            down_scales=list(weights[2].scales),
            weight_format=str(packing.format),
            products=packing.products,
        )

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, format={self.packings[GATE_UP].format}"

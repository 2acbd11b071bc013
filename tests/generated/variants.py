"""Runs a recorded program in the other ways that are as right as eager's: in float64, or with other ties."""

import math

import torch
import torch.nn.functional as F
from torch import fx

_NORMALISERS = ("softmax", "log_softmax", "logsumexp", "max")


class Variant(fx.Interpreter):
    """Given float64 inputs, it keeps in float64 all that comes from them. Constants keep the rounding of their types.

    Ties in a ranking go to the lowest position or, given a `generator`, to any. A query that sees no key gives NaN,
    because latentc promises zeros there and not eager's average.
    """

    def __init__(self, program, module, wide, generator=None):
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self._program, self._wide, self._generator = program, wide, generator
        self._from_wide, self._cast_constants = set(), set()
        self._hidden = torch.finfo(program.dtype).min / 2

    def run_node(self, node):
        if not node.op.startswith("call"):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        name = getattr(node.target, "__name__", node.target)
        given = [self.env[n] for n in node.all_input_nodes if n not in self._cast_constants]
        is_wide = self._wide and any(getattr(each, "dtype", None) == torch.float64 for each in given)
        if name == "to" and is_wide:
            self._from_wide.add(node)
        elif name == "to" and node.all_input_nodes[0] not in self._from_wide:
            # The program's own cast to float64 does not make a constant wide.
            self._cast_constants.add(node)
        if is_wide:
            target = args[0]
            args, kwargs = fx.node.map_aggregate((args, kwargs), self._widened)
            args = (target, *args[1:]) if name.endswith("_") or name == "setitem" else args
        if name in ("topk", "argsort") and args[0].is_floating_point():
            return self._ranked(name, *args, **kwargs)
        if name == "sort" and args[0].is_floating_point() and self._generator is not None:
            # A library's product rounds equal keys' scores by their place. Ties at 0 are exact, and stay.
            signs = torch.randint(-1, 2, args[0].shape, generator=self._generator)
            args = (args[0] * (1 + torch.finfo(args[0].dtype).eps * signs.to(args[0].dtype)), *args[1:])
        if name == "_grouped_mm" and is_wide:
            parts = args[0].tensor_split(kwargs["offs"][:-1].tolist())
            return torch.cat([part @ matrix for part, matrix in zip(parts, args[1], strict=True)])
        if name in _NORMALISERS:
            args = (self._blinded(args[0], args[0], kwargs["dim"] if "dim" in kwargs else args[1]), *args[1:])
        result = getattr(self, node.op)(node.target, args, kwargs)
        if name == "logsumexp" and self._wide:
            # Beyond this, float64 too rounds the sum away, so it cannot measure eager's error.
            return result.masked_fill(result.abs() > 2.0**40, math.nan)
        if node.target is F.scaled_dot_product_attention and args[3] is not None and args[3].is_floating_point():
            # Eager gives zeros too where the mask is all -inf.
            return self._blinded(result, args[3].where(args[3].amax(-1, keepdim=True) > -math.inf, 0), -1)
        # A tensor that comes back from integers is as wide as it was before.
        is_cast = name == "to" and (is_wide or node.all_input_nodes[0] in self._from_wide)
        return self._widened(result) if is_cast else result

    def _widened(self, value):
        if isinstance(value, torch.dtype) and value.is_floating_point:
            # A cast to a type with less precision than the program's is part of its meaning.
            return torch.float64 if torch.finfo(value).eps <= torch.finfo(self._program.dtype).eps else value
        return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    def _blinded(self, tensor, scores, dim):
        return tensor.masked_fill(scores.amax(dim, keepdim=True) <= self._hidden, math.nan)

    def _ranked(self, name, scores, k_or_dim, largest=True, descending=True):
        count = scores.shape[-1]
        order = torch.arange(count) if self._generator is None else torch.randperm(count, generator=self._generator)
        best, places = scores[..., order].sort(dim=-1, descending=largest and descending, stable=True)
        return order[places] if name == "argsort" else (best[..., :k_or_dim], order[places[..., :k_or_dim]])

"""Plan once, launch many times: what a lowering does for one call is written down as a function, for calls alike.

A lowering reads no tensor's values. So its allocations, torch calls and launches follow from the `signature`.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..ir import Op
from ..ir.torch_internals import observing_ops
from ..kernels.launchers import Arguments, Grid, Launcher, Relaunch, span_of
from ..kernels.source import Kernel
from ..kernels.triton_internals import with_base
from .operands import precision

# What a plan returns, having done nothing, for a call that it does not suit.
UNSUITED = object()
LaunchPlan = Callable[..., Any]
_PLAIN = frozenset({type(None), bool, int, float, str})


def signature(arguments: Sequence[Any]) -> Hashable:
    return tuple([
        each if type(each) in _PLAIN
        else signature(each) if type(each) is list
        else (each.shape, each.stride(), each.dtype, each.device, each.data_ptr() & 15)
        for each in arguments
    ])  # fmt: skip


def run_and_plan(
    kind: type[Op], arguments: Sequence[Any], lower: Callable[[Any, Launcher], Any], launcher: Launcher
) -> tuple[Any, LaunchPlan]:
    """The call's result, and a function of the same positional arguments that repeats it."""
    planner = _Planner(launcher)
    given = {name: planner.take(name, each) for name, each in zip(kind.parameters, arguments, strict=False)}
    op = kind(**given)
    planner.keep_apart([name for name in kind.mutates if isinstance(given.get(name), Tensor)])
    with observing_ops(planner.note_op):
        result = lower(op, planner)
    return result, planner.finish(list(given), result)


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    start: int  # in bytes, as is `span`
    span: int

    @classmethod
    def of(cls, t: Tensor) -> "_Layout":
        return cls(t.dtype, t.shape, t.stride(), int(t.storage_offset()) * t.itemsize, span_of(t) * t.itemsize)


class _Planner(Launcher):
    def __init__(self, launcher: Launcher) -> None:
        self.target, self._launcher, self._is_launching = launcher.target, launcher, False
        # For each storage, the expression and the layout of the tensor that brought it.
        self._roots: dict[StorageWeakRef, tuple[str, _Layout]] = {}
        self._constants: dict[str, Any] = {"torch": torch, "UNSUITED": UNSUITED}
        self._refusals: list[str] = []
        self._lines: list[str] = []

    def take(self, name: str, argument: Any) -> Any:
        """Each input gets a storage of its own on the same memory, by which its views are known."""
        if isinstance(argument, list):
            return [self.take(f"{name}[{number}]", each) for number, each in enumerate(argument)]
        if isinstance(argument, Tensor):
            layout = argument.storage_offset(), argument.shape, argument.stride()
            argument = argument.new_empty(0).set_(argument.untyped_storage()[:], *layout)
            self._add_root(name, argument)
        return argument

    def keep_apart(self, written: list[str]) -> None:
        """Which inputs overlap is the one thing that the signature does not tell."""
        spans = {name: layout.span for name, layout in self._roots.values() if layout.span}
        self._refusals += [
            f"{-spans[read]} < {read}.data_ptr() - {target}.data_ptr() < {spans[target]}"
            for target in spans.keys() & written
            for read in spans.keys() - written
        ]

    def note_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, writes: bool) -> None:
        if self._is_launching:
            return
        name, made = f"t{len(self._roots)}", {}
        for number, each in enumerate(result if isinstance(result, (list, tuple)) else [result]):
            if isinstance(each, Tensor) and StorageWeakRef(each.untyped_storage()) not in self._roots:
                made[name if each is result else f"{name}[{number}]"] = each
        assert torch.Tag.data_dependent_output not in op.tags, f"a lowering read a value with {op}"
        if "empty" in op.__name__:
            layout = f"{tuple(result.shape)}, {result.stride()}, dtype={result.dtype}"
            self._lines.append(f"{name} = torch.empty_strided({layout}, device={self._value(result.device)})")
        elif made or writes:
            given = [*map(self._value, args), *(f"{key}={self._value(each)}" for key, each in kwargs.items())]
            call = f"{self._constant(op)}({', '.join(given)})"
            self._lines.append(f"with torch.no_grad(): {name} = {call}" if made else f"with torch.no_grad(): {call}")
        for expression, tensor in made.items():
            self._add_root(expression, tensor)

    def run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> Relaunch | None:
        self._is_launching = True
        try:
            relaunch = self._launcher.run(kernel, grid, arguments)
        finally:
            self._is_launching = False
        if getattr(kernel.spec, "dtype", None) == "float32":
            now = precision(torch.float32)
            self._refusals.append(f"{self._constant(precision)}(torch.float32) != {self._constant(now)}")
        self._lines.append(f"{self._constant(relaunch)}({', '.join(map(self._argument, arguments.values()))})")
        return relaunch

    def finish(self, parameters: list[str], result: Any) -> LaunchPlan:
        body, freed = [f"return {self._value(result)}"], set(re.findall(r"\bt\d+\b", self._value(result)))
        # Scratch is freed after its last use, as in the lowering, so that the next piece can have its memory.
        for line in reversed(self._lines):
            last_used = set(re.findall(r"\bt\d+\b", line)) - freed
            body[:0] = [line, *(f"del {name}" for name in sorted(last_used))]
            freed |= last_used
        source = [
            f"def plan({', '.join(parameters)}):",
            *(f"    if {refusal}: return UNSUITED" for refusal in dict.fromkeys(self._refusals)),
            f"    with {self._constant(self._launcher.on_device)}():",
            *(f"        {line}" for line in body),
        ]
        exec("\n".join(source), self._constants)
        return self._constants["plan"]

    def _add_root(self, name: str, tensor: Tensor) -> None:
        self._roots[StorageWeakRef(tensor.untyped_storage())] = name, _Layout.of(tensor)

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _locate(self, tensor: Tensor) -> tuple[str, _Layout, int]:
        """Its root's expression and layout, and its distance from that in bytes."""
        name, root = self._roots[StorageWeakRef(tensor.untyped_storage())]
        return name, root, _Layout.of(tensor).start - root.start

    def _argument(self, value: Any) -> str:
        """A card's kernel takes addresses, which spares making the views."""
        if isinstance(value, Tensor) and value.is_cuda:
            name, _, distance = self._locate(value)
            return f"{name}.data_ptr() + {distance}" if value.numel() else "0"
        if isinstance(value, Tensor) or not hasattr(value, "base"):
            return self._value(value)
        return f"{self._constant(with_base)}({self._constant(with_base(value, None))}, {self._value(value.base)})"

    def _value(self, value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return ("[{}]" if isinstance(value, list) else "({})").format("".join(f"{self._value(v)}, " for v in value))
        if not isinstance(value, Tensor):
            return repr(value) if type(value) is int else self._constant(value)
        name, root, distance = self._locate(value)
        if _Layout.of(value) == root:
            return name
        offset = f"({name}.storage_offset() * {root.dtype.itemsize} + {distance}) // {value.itemsize}"
        if value.dtype == root.dtype:
            return f"{name}.as_strided({tuple(value.shape)}, {value.stride()}, {offset})"
        empty = f"{name}.new_empty(0, dtype={value.dtype})"
        return f"{empty}.set_({name}.untyped_storage(), {offset}, {tuple(value.shape)}, {value.stride()})"

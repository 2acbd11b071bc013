"""Turns a dataclass of arguments into a `torch.ops.latentc` op."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, dataclass_transform

import torch
from torch import Tensor, fx

KERNELS = ("auto", "triton", "interpret", "reference")

_LIBRARY = torch.library.Library("latentc", "FRAGMENT")
_CLASSES: dict[Any, type["Op"]] = {}
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    list[Tensor] | None: "Tensor[]?",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """One call of an IR op. Subclasses declare the arguments as fields."""

    name: ClassVar[str]
    returns: ClassVar[str]
    mutates: ClassVar[tuple[str, ...]] = ()
    counted_as: ClassVar[str | None] = None  # the name in `Report.ops`; helper ops have none
    overload: ClassVar[Any]
    parameters: ClassVar[tuple[str, ...]]

    kernels: str = "auto"
    checked: bool = False
    compare_as: str = ""  # if given, the reference runs too, and a difference is an error that gives this label

    def check(self) -> None:
        """Raise if shapes, dtypes or devices are wrong. Reads no data and adds no guard."""

    def check_values(self) -> None:
        """Raise if the metadata's values are wrong. Synchronises with a GPU."""

    def empty_outputs(self) -> Any:
        """The shape rule: uninitialised, contiguous results."""

    def reference(self) -> Any:
        raise NotImplementedError

    @classmethod
    def called_with(cls, *arguments: Any, **named: Any) -> "Op":
        op = cls(**dict(zip(cls.parameters, arguments, strict=False)), **named)
        op.validate()
        return op

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors().values())).device

    def validate(self) -> None:
        if self.kernels not in KERNELS:
            raise ValueError(f"{self.name}: kernels is {self.kernels!r}; valid values: {', '.join(KERNELS)}")
        device = self.device
        for name, tensor in self.tensors().items():
            if tensor.device != device:
                raise ValueError(f"{self.name}: {name} is on {tensor.device}, but other arguments are on {device}")
        try:
            self.check()
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None


@dataclasses.dataclass
class Executor:
    """Runs the calls of one op."""

    kind: type[Op]
    execute: Callable[[Any], Any]

    def __call__(self, *arguments: Any) -> Any:
        op = self.kind.called_with(*arguments)
        device = op.device.type
        if op.checked or device == "cpu":
            try:
                op.check_values()
            except ValueError as error:
                raise ValueError(f"{op.name}: {error}") from None
        with torch.no_grad(), torch.autocast(device, enabled=False):
            return self.execute(op)


# Each call looks its op up here. It finds the reference, unless a lowering has been registered.
EXECUTORS: dict[type[Op], Executor] = {}
OpT = TypeVar("OpT", bound=Op)


def added(default: Any) -> Any:
    """The default of an argument that goes last in the schema, so that those of a released op keep their places."""
    return dataclasses.field(default=default, metadata={"added": True})


@dataclass_transform(frozen_default=True, kw_only_default=True)
def arguments(cls: type[OpT]) -> type[OpT]:
    """Declare arguments that several ops share."""
    return dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def define(cls: type[OpT]) -> type[OpT]:
    """Register `cls` as `torch.ops.latentc.<cls.name>`. Required arguments come first in the schema."""
    cls = arguments(cls)
    common = {field.name for field in dataclasses.fields(Op)}
    fields = sorted(
        dataclasses.fields(cls),
        key=lambda f: (f.default is not dataclasses.MISSING, "added" in f.metadata, f.name in common),
    )
    cls.parameters = tuple(field.name for field in fields)

    EXECUTORS[cls] = Executor(cls, lambda op: op.reference())

    def infer(*arguments: Any, **named: Any) -> Any:
        return cls.called_with(*arguments, **named).empty_outputs()

    schema = ", ".join(_declaration(field, cls.mutates) for field in fields)
    _LIBRARY.define(f"{cls.name}({schema}) -> {cls.returns}", tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(cls.name, lambda *arguments: EXECUTORS[cls](*arguments), "CompositeExplicitAutograd")
    torch.library.register_fake(f"latentc::{cls.name}", infer, lib=_LIBRARY)
    cls.overload = getattr(torch.ops.latentc, cls.name).default
    _CLASSES[cls.overload] = cls
    return cls


def _declaration(field: dataclasses.Field[Any], mutates: tuple[str, ...]) -> str:
    kind = _SCHEMA_TYPES[field.type]
    if field.name in mutates:
        kind = kind.replace("Tensor", f"Tensor(a{mutates.index(field.name)}!)")
    if field.default is dataclasses.MISSING:
        return f"{kind} {field.name}"
    default = f'"{field.default}"' if isinstance(field.default, str) else field.default
    return f"{kind} {field.name}={default}"


def op_class(node: fx.Node) -> type[Op] | None:
    return _CLASSES.get(node.target) if node.op == "call_function" else None


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments that an IR node passes, by name."""
    return dict(zip(_CLASSES[node.target].parameters, node.args, strict=False)) | dict(node.kwargs)


def bind(node: fx.Node) -> Any:
    """An IR node as its op, holding the fake values of its arguments."""
    return _CLASSES[node.target](**fx.map_arg(named_arguments(node), lambda argument: argument.meta["val"]))

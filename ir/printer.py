"""Graphs as text, with shapes, the argument names of IR ops and the model's source lines."""

import re
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch import fx

from .op import named_arguments, op_class
from .source import Source, source_of

_DTYPES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u"}
# Dynamo names a weight `l_self_modules_layers_modules_0_modules_mlp_parameters_weight_`.
_CONTAINERS = re.compile(r"_(?:modules|parameters|buffers)(?=_)")


class Line(NamedTuple):
    text: str
    source: Source | None
    node: fx.Node | None  # None for a comment


def format_graph(graph: fx.Graph) -> str:
    return "".join(f"{line.text}\n" for line in lines_of(graph))


def lines_of(graph: fx.Graph) -> list[Line]:
    lines, previous = [], None
    for node in graph.nodes:
        source = source_of(node) if node.op != "placeholder" else None
        if source is not None and source != previous:
            lines.append(Line(f"# {PurePath(source.file).name}:{source.line}  {source.code}".rstrip(), source, None))
            previous = source
        lines.append(Line(_CONTAINERS.sub("", format_node(node)), source, node))
    return lines


def format_node(node: fx.Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]!r}"
    value = node.meta.get("val")
    result = "" if value is None else f"{node.name}: {format_value(value)} = "
    if node.op != "call_function":
        return f"{node.name}: {format_value(value)} = {'input' if node.op == 'placeholder' else 'constant'}"
    if op_class(node):
        arguments = [f"{name}={given!r}" for name, given in named_arguments(node).items() if given is not None]
    else:
        arguments = [*map(repr, node.args), *(f"{name}={given!r}" for name, given in node.kwargs.items())]
    target = str(node.target) if hasattr(node.target, "namespace") else getattr(node.target, "__name__", "call")
    return f"{result}{target.removesuffix('.default')}({', '.join(arguments)})"


def format_value(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        kind = dtype.rstrip("0123456789")
        return f"{_DTYPES.get(kind, kind)}{dtype[len(kind) :]}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(format_value, value))})"
    return str(value)

"""Where in the model a node came from: its line of source, and the module that was running."""

import os
import re
from typing import NamedTuple

import torch
from torch import fx

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)\n?(?: {4}(.*))?')
_MODULE = "Module "
# Dynamo spells a path as `L['self']._modules['layers']._modules['0'].mlp`, or as `L['self'].layers[0].mlp`.
_STEP = re.compile(r"(?:\._modules)?\['([^']*)'\]|\[(\d+)\]|\.(\w+)")


class Source(NamedTuple):
    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def source_of(node: fx.Node) -> Source | None:
    """The innermost line in the file of the module that was running, rather than in a helper library."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if not frames:
        return None
    frames = [frame for frame in frames if not frame[0].startswith(TORCH_FOLDER) or frame[2] == "forward"] or frames
    model_file = next((file for file, _, function, _ in reversed(frames) if function == "forward"), frames[-1][0])
    file, line, _, code = next(frame for frame in reversed(frames) if frame[0] == model_file)
    return Source(file, int(line), code.strip())


def note_module(node: fx.Node) -> None:
    """Heads the node's stack trace with its module's path, which then reaches whatever a pass puts in its place."""
    if modules := node.meta.get("nn_module_stack"):
        spelling, _ = next(reversed(modules.values()))
        _, *steps = ["".join(step) for step in _STEP.findall(spelling)] or [""]
        node.meta["stack_trace"] = f"{_MODULE}{'.'.join(steps)}\n{node.meta.get('stack_trace') or ''}"


def module_of(node: fx.Node) -> str:
    """A path such as `model.layers.3.self_attn`, or "" for code outside any submodule."""
    first_line = (node.meta.get("stack_trace") or "").partition("\n")[0]
    return first_line.removeprefix(_MODULE) if first_line.startswith(_MODULE) else ""


def place_of(node: fx.Node) -> str:
    return str(source_of(node) or "an unknown line")

"""Where graph breaks have cut the call that a graph is part of."""

import dis
import functools
import re
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from torch import fx, nn

from ...integrations.foreign_modules import remedy_for
from ...ir import torch_internals as internals
from ...ir.source import TORCH_FOLDER
from ...passes import Declined

_FORWARD = re.compile(r"forward|.*_in_forward_at_\d+")


@dataclass(frozen=True)
class Cut(Declined):
    """A block that a graph break keeps from the passes. Many graphs may show the same one."""

    culprit: str = field(default="", compare=False)  # the file of the break


class GraphBreak(NamedTuple):
    description: str
    file: str
    remedy: str = ""

    @classmethod
    def of(cls, recorded: Any) -> "GraphBreak":
        stack = [
            frame for frame in recorded.user_stack if not frame.filename.startswith(TORCH_FOLDER)
        ] or recorded.user_stack
        cause, inner = recorded.reason.strip().partition("\n")[0], stack[-1]
        outer = next((frame for frame in reversed(stack) if _FORWARD.fullmatch(frame.name)), stack[0])
        cause = "a branch on a tensor's value" if cause.startswith("generic_jump") else cause
        called = f", called from {outer.filename}:{outer.lineno}" * (outer is not inner)
        description = f"a graph break at {inner.filename}:{inner.lineno} ({cause}{called})"
        return cls(description, inner.filename, remedy_for([frame.filename for frame in stack]))

    def cut(self, what: str, effect: str, source: str, module: str = "") -> Cut:
        return Cut(what, f"{self.description} {effect}{self.remedy}", source, module, self.file)


class CompiledCall:
    """The state of the compiled call while Dynamo hands over `module`."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.frames = internals.running_frames()
        self._final = internals.final_graph_break(module)

    @functools.cached_property
    def paths(self) -> dict[nn.Module, str]:
        """Every module that the running functions hold, and those inside them, in the model's order."""
        paths: dict[nn.Module, str] = {}
        for _, names in reversed(self.frames):
            for root in names.values():
                if issubclass(type(root), nn.Module) and root not in paths:
                    paths |= {each: path for path, each in root.named_modules()}
        return paths

    @property
    def later_modules(self) -> list[nn.Module]:
        """Those that follow the innermost running one."""
        modules = list(self.paths)
        return modules[modules.index(self.running_modules[0]) + 1 :] if self.running_modules else []

    @functools.cached_property
    def running_modules(self) -> list[nn.Module]:
        """Those whose methods are running, innermost first."""
        owners = (names.get(code.co_varnames[0]) for code, names in self.frames if code.co_argcount)
        return list({id(owner): owner for owner in owners if issubclass(type(owner), nn.Module)}.values())  # type: ignore[arg-type]

    @functools.cached_property
    def break_before(self) -> GraphBreak | None:
        """Why the graph does not start where the call does."""
        codes = [code for code, _ in self.frames if not code.co_filename.startswith(TORCH_FOLDER)]
        if codes and not internals.is_resumed(codes[0]):
            del codes[0]
        for code in codes:
            if (found := break_within(code, but=self._final)) is not None:
                return found
        # Dynamo keeps no record of a break that it cannot resume from. It runs the whole function eagerly.
        for code in codes:
            if has_loop(code) or code.co_exceptiontable:
                part = "loop" if has_loop(code) else "try or with block"
                return GraphBreak(
                    f"a graph break in a {part} of {code.co_name} ({place_of_code(code)})", code.co_filename
                )
        return None

    @property
    def break_after(self) -> GraphBreak | None:
        """Why the graph does not end where the call does."""
        if self._final is not None:
            return GraphBreak.of(self._final)
        return self.break_before if len(self.frames) > 1 else None

    @property
    def any_break(self) -> GraphBreak | None:
        return self.break_before or self.break_after


def break_within(code: CodeType, but: Any = None) -> GraphBreak | None:
    """The latest in this function, or in one that it calls."""
    lines = range(code.co_firstlineno, max(line or 0 for _, _, line in code.co_lines()) + 1)
    for recorded in reversed(internals.graph_breaks()):
        stack = () if recorded is but else recorded.user_stack
        if any(frame.filename == code.co_filename and frame.lineno in lines for frame in stack):
            return GraphBreak.of(recorded)
    return None


def has_loop(code: CodeType) -> bool:
    return any(step.opname == "FOR_ITER" or "BACKWARD" in step.opname for step in dis.get_instructions(code))


def place_of_code(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"

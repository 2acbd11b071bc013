"""Generates the entry that specialises a kernel for one spec, and assembles the whole source for a dump."""

import ast
import dataclasses
import functools
import hashlib
import importlib
import inspect
import linecache
import re
import textwrap
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from . import triton_internals
from .specs import Spec

# A kernel that waits before it touches memory may be started while the one before it runs.
WAIT, RELEASE = "    tl.extra.cuda.gdc_wait()", "    tl.extra.cuda.gdc_launch_dependents()"
_IMPORTS = "from collections import namedtuple\n\nimport triton\nimport triton.language as tl\n"
_GLUON = "from triton.experimental import gluon\n"
_WIDTH = 116


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    spec: Spec
    entry: str  # the generated part: the spec's constants, its hooks, and a function of the launch's arguments

    @functools.cached_property
    def source(self) -> str:
        """The entry after all that it calls. This runs by itself."""
        parts = _needed_by(self.entry).values()
        imports = dict.fromkeys([*_IMPORTS.splitlines(), *(line for part in parts for line in part.imports)])
        return "\n\n\n".join(
            [f"{_wrap(repr(self.spec), '# ')}\n" + "\n".join(imports), *(p.text for p in parts), self.entry]
        )

    @functools.cached_property
    def identifier(self) -> str:
        return f"{self.spec.name}_{hashlib.sha256(self.source.encode()).hexdigest()[:10]}"

    @functools.cached_property
    def function(self) -> Any:
        """The Triton function. The entry stays in memory, and calls the kernel in its own file."""
        filename, text = f"<latentc>/{self.identifier}.py", _IMPORTS + _GLUON * self.spec.gluon + self.entry
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
        namespace = {name: _load(name) for name in _names_in(self.entry) if name in _definitions()}
        namespace["__name__"] = "latentc_generated"
        exec(compile(text, filename, "exec"), namespace)
        triton_internals.hash_in_order(map(_load, _needed_by(self.entry)))
        function = namespace[self.spec.name]
        older = self.spec.fills_registers
        return triton_internals.reassembled(function, older) if older or self.spec.hints_copies else function

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        schedule = self.spec.schedule
        options = {"num_warps": schedule.warps, "num_stages": schedule.stages, "enable_fp_fusion": self.spec.contracts}
        options |= {"maxnreg": schedule.registers} if schedule.registers else {}
        options |= {"launch_pdl": True} if self.spec.overlaps_launch else {}
        return options | {"debug": True, "sanitize_overflow": False} if self.spec.asserts else options


@functools.cache
def generate(spec: Spec, parameters: tuple[str, ...]) -> Kernel:
    """The entry takes `parameters`, and packs them as the annotations of the kernel's own ask."""
    _, *wanted = inspect.signature(_load(spec.kernel).fn).parameters.values()
    given, types = {*parameters, *(hook.name for hook in spec.hooks)}, dict[str, str]()
    read = set(re.findall(r"\.(\w+)", "\n".join(part.text for part in _needed_by(spec.kernel).values())))
    arguments = [_constant(spec, read, types), *(_packed(each.name, each.annotation, given) for each in wanted)]
    generic = [name for name in parameters if re.sub(r"\d|_stride_.", "", name) not in spec.vectorised]
    # Where the kernel has the entry's name, which is the one that a profile shows, the entry calls it by another.
    entry = [
        f"@{'gluon' if spec.gluon else 'triton'}.jit(do_not_specialize=[",
        _wrap(", ".join(f'"{name}"' for name in generic), "    "),
        f"])\ndef {spec.name}(\n{_wrap(', '.join(parameters), '    ')}\n):",
        *(_overlap(given) if spec.overlaps_launch and not spec.waits_itself else ()),
        # A stride of 1 arrives as a constant, which Triton 3.6 loses in a nested tuple. Assigned, it is a value.
        *(f"    {name} = {name}" for name in parameters if "_stride_" in name and name not in generic),
        textwrap.indent(_call("kernel", arguments, 0), "    "),
    ]
    hooks = [f"@triton.jit\ndef {h.name}({h.parameters}):\n    " + "\n    ".join(h.lines) for h in spec.hooks]
    return Kernel(
        spec, "\n\n\n".join(["\n".join([f"kernel = {spec.kernel}", *types.values()]), *hooks, "\n".join(entry)]) + "\n"
    )


def _overlap(given: Collection[str]) -> list[str]:
    """The next kernel is released after the wait. Any sooner, many would stand in line and slow the one that works."""
    call = textwrap.indent(_call("prefetch", [_packed("ahead", _load("Prefetched"), given)], 0), "    ")
    return [*[call] * ("ahead0" in given), WAIT, RELEASE]


def _constant(value: Any, read: Collection[str], types: dict[str, str]) -> str:
    """A spec becomes a named tuple of those of its fields and properties that the kernel reads."""
    if isinstance(value, tuple):
        return f"({''.join(f'{_constant(each, read, types)}, ' for each in value)})"
    if not dataclasses.is_dataclass(value):
        return repr(value)
    kind, names = type(value).__name__, [name for name in dir(value) if name in read]
    types[kind] = f'{kind} = namedtuple("{kind}", "{" ".join(names)}")'
    return _call(kind, [f"{name}={_constant(getattr(value, name), read, types)}" for name in names])


def _packed(name: str, kind: Any, given: Collection[str]) -> str:
    """`steps/arguments.py` gives the rules. Arguments `<name>0`, `<name>1` and so on become a tuple."""
    fields = kind.__annotations__ if hasattr(kind, "_fields") else {}
    if f"{name}0" in given:
        numbered = (each for each in (f"{name}{number}" for number in range(len(given))) if each in given)
        return f"({''.join(f'{_packed(each, kind, given)}, ' for each in numbered)})"
    if fields and "base" not in fields:
        return _call(kind.__name__, [f"{field}={_packed(field, inner, given)}" for field, inner in fields.items()])
    if not fields:
        return name if name in given else "None"
    parts = {name + "_" + re.sub("^by_(.).*", r"stride_\1", field): inner for field, inner in list(fields.items())[1:]}
    return _call(
        kind.__name__, [_packed(name, None, given), *(_packed(part, inner, given) for part, inner in parts.items())]
    )


def _call(function: str, arguments: list[str], room: int = _WIDTH - 16) -> str:
    if len(line := f"{function}({', '.join(arguments)})") <= room:
        return line
    return f"{function}(\n" + textwrap.indent("".join(f"{argument},\n" for argument in arguments), "    ") + ")"


class _Definition(NamedTuple):
    module: str
    text: str
    imports: tuple[str, ...]  # those of its module that are not of other definitions


@functools.cache
def _definitions() -> dict[str, _Definition]:
    """Every function, tuple and constant of the kernels' files, by its name. No two share one."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("*/[!_]*.py")):
        lines = path.read_text(encoding="utf-8").splitlines()
        body = ast.parse("\n".join(lines)).body
        imports = [ast.unparse(node) for node in body if isinstance(node, (ast.Import, ast.ImportFrom))]
        outer = [line.replace("from ..triton_", f"from {__package__}.triton_") for line in imports]
        for node, before in zip(body[1:], body, strict=False):
            if name := getattr(
                node.targets[0] if isinstance(node, ast.Assign) else node, "id", getattr(node, "name", "")
            ):
                text = "\n".join(lines[before.end_lineno : node.end_lineno]).strip()
                module = f"{__package__}.{path.parent.name}.{path.stem}"
                found[name] = _Definition(module, text, tuple(line for line in outer if "from ." not in line))
    return found


def _load(name: str) -> Any:
    return getattr(importlib.import_module(_definitions()[name].module), name)


@functools.lru_cache(1024)
def _names_in(text: str) -> Iterable[str]:
    return dict.fromkeys(node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name))


def _needed_by(
    text: str, found: dict[str, _Definition] | None = None, seen: set[str] | None = None
) -> dict[str, _Definition]:
    """Each definition comes after those that it names."""
    found, seen = {} if found is None else found, set() if seen is None else seen
    for name in _names_in(text):
        if name in _definitions() and name not in seen:
            seen.add(name)
            _needed_by(_definitions()[name].text, found, seen)
            found[name] = _definitions()[name]
    return found


def _wrap(text: str, prefix: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=prefix, subsequent_indent=prefix)

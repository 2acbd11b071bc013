"""Fills a skeleton from a spec, and loads the result."""

import ast
import functools
import hashlib
import linecache
import math
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from . import triton_internals
from .specs import Spec

MOST_SPLITS = 128
# A split tells the merge its block's number of rows and first row, its own number, the number of splits, and where
# their partial results start. Padding keeps the five in one sector of memory.
SHARE_FIELDS = 8
# The most sequences, padding included, among which a kernel balances its work.
MOST_BALANCED = 512
# The most tiles that they may have in all. Times the number of teams or of sequences, this still fits 32 bits.
LONGEST_LINE = (1 << 22) - 1
# In a batch-invariant call, split i starts at key FIXED_SPLIT_KEYS * i * i.
FIXED_SPLITS, FIXED_SPLIT_KEYS = 32, 128
# Expanded keys and values are written in whole tiles of this many rows.
EXPANDED_TILE = 128


def padded(width: int) -> int:
    """A tile's size: a power of two, and no less than a matrix product takes."""
    return max(16, 1 << (width - 1).bit_length())


# A kernel that waits before it touches memory may be started while the one before it runs.
OVERLAP = ("    tl.extra.cuda.gdc_wait()", "    tl.extra.cuda.gdc_launch_dependents()")
_SKELETONS = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "skeletons"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_SKELETONS.filters["padded"] = padded
_SKELETONS.tests["matching"] = lambda name, pattern: re.match(pattern, name) is not None
_SKELETONS.globals.update(EXPANDED_TILE=EXPANDED_TILE, SHARE_FIELDS=SHARE_FIELDS, MOST_BALANCED=MOST_BALANCED)
_SKELETONS.globals.update(FIXED_SPLIT_KEYS=FIXED_SPLIT_KEYS, LONGEST_LINE=LONGEST_LINE)
_SKELETONS.globals.update(LOG2E=math.log2(math.e), LN2=math.log(2), MOST_SPLITS=MOST_SPLITS)


@dataclass(frozen=True, eq=False)
class Kernel:
    spec: Spec
    source: str

    @functools.cached_property
    def identifier(self) -> str:
        return f"{self.spec.name}_{hashlib.sha256(self.source.encode()).hexdigest()[:10]}"

    @functools.cached_property
    def function(self) -> Any:
        """The Triton function. Source stays in memory, and Triton's cache keys the binaries by its content."""
        filename = f"<latentc>/{self.identifier}.py"
        linecache.cache[filename] = (len(self.source), None, self.source.splitlines(keepends=True), filename)
        namespace: dict[str, Any] = {"__name__": "latentc_generated"}
        exec(compile(self.source, filename, "exec"), namespace)
        function = namespace[self.spec.name]
        return triton_internals.with_older_assembler(function) if self.spec.fills_registers else function

    @property
    def options(self) -> dict[str, Any]:
        schedule = self.spec.schedule
        options = {"num_warps": schedule.warps, "num_stages": schedule.stages, "enable_fp_fusion": self.spec.contracts}
        options |= {"maxnreg": schedule.registers} if schedule.registers else {}
        options |= {"launch_pdl": True} if self.spec.overlaps_launch else {}
        return options | {"debug": True, "sanitize_overflow": False} if self.spec.asserts else options


@functools.cache
def generate(spec: Spec, parameters: tuple[str, ...]) -> Kernel:
    generic = [name for name in parameters if name.partition("_stride_")[0] not in spec.vectorised]
    signature = "\n".join([
        f"@{'gluon' if spec.gluon else 'triton'}.jit(do_not_specialize=[",
        _wrap(", ".join(f'"{name}"' for name in generic), "    "),
        "])",
        f"def {spec.name}(",
        _wrap(", ".join(parameters), "    "),
        "):",
        *OVERLAP * spec.overlaps_launch,
    ])  # fmt: skip
    skeleton = _SKELETONS.get_template(f"{spec.skeleton}.py.jinja")
    body = skeleton.render(spec=spec, signature=signature, parameters=parameters).strip()
    imports = triton_internals.gluon_imports() if spec.gluon else "import triton\nimport triton.language as tl\n"
    header = f"{_wrap(repr(spec), '# ')}\n{imports}\n\n"
    return Kernel(spec, header + _steps_called_by(body) + re.sub(r"\n\s*\n(?= )", "\n\n", body) + "\n")


@functools.cache
def _steps() -> dict[str, str]:
    """The source of every function in `steps/`, by its name."""
    sources = {}
    for path in sorted((Path(__file__).parent / "steps").glob("*.py")):
        text = path.read_text(encoding="utf-8")
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef):
                sources[node.name] = "\n".join(text.splitlines()[node.decorator_list[0].lineno - 1 : node.end_lineno])
    return sources


def _steps_called_by(body: str) -> str:
    """Steps are copied in rather than imported, so that a kernel's source is whole in a dump and in its digest."""
    needed: set[str] = set()
    pending = [body]
    while pending:
        for name in set(re.findall(r"(\w+)\(", pending.pop())) & _steps().keys() - needed:
            needed.add(name)
            pending.append(_steps()[name])
    return "".join(f"{source}\n\n\n" for name, source in _steps().items() if name in needed)


def _wrap(text: str, prefix: str) -> str:
    return textwrap.fill(text, 116, initial_indent=prefix, subsequent_indent=prefix)

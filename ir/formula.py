"""Formulas: how `kv_update` and `project` compute a row as they load it, as text that an op can take.

    out[0:32] = bfloat16(sub(mul(x[0:64:2], a0[0:32]), mul(x[1:64:2], a1[0:32]))); out[32:64] = ...

`x` is the given row, and `a0`, `a1`, ... are the op's operands. All arithmetic is in fp32, so every rounding to a
narrower type is spelt out. `sum` adds up its argument's columns. A single column, or a number, broadcasts.
"""

import ast
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .checks import FLOATS, differs, expect

ROW = "x"
# Each function's number of arguments, and its meaning.
FUNCTIONS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "add": (2, torch.add),
    "sub": (2, torch.sub),
    "mul": (2, torch.mul),
    "div": (2, torch.div),
    "neg": (1, torch.neg),
    "sqrt": (1, torch.sqrt),
    "rsqrt": (1, torch.rsqrt),
    "where": (3, lambda condition, a, b: torch.where(condition != 0, a, b)),
    "sum": (1, lambda terms: terms.sum(-1, keepdim=True)),
    "bfloat16": (1, lambda exact: exact.bfloat16().float()),
    "float16": (1, lambda exact: exact.half().float()),
}


@dataclass(frozen=True)
class Columns:
    name: str
    span: range

    def __str__(self) -> str:
        return f"{self.name}[{self.span[0]}:{self.span[-1] + 1}{f':{self.span.step}' if self.span.step > 1 else ''}]"

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[..., self.span.start : self.span.stop : self.span.step]


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Term", ...]

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


Term = Columns | Call | float
# Runs of the result's columns, and what each holds.
Formula = tuple[tuple[range, Term], ...]


def operand_name(number: int) -> str:
    return f"a{number}"


def formula_inputs(rows: Tensor, operands: Sequence[Tensor] | None) -> dict[str, Tensor]:
    return {ROW: rows} | {operand_name(number): operand for number, operand in enumerate(operands or ())}


def check_operands(operands: Sequence[Tensor] | None, tokens: torch.Size, device: torch.device) -> None:
    for operand in operands or ():
        expect("operands", operand, (*["tokens"] * len(tokens), "width"), (*FLOATS, torch.bool))
        if any(differs(size, 1) and differs(size, want) for size, want in zip(operand.shape, tokens, strict=False)):
            raise ValueError(f"operands holds shape {list(operand.shape)}, but there are {list(tokens)} tokens")
        if operand.device != device:
            raise ValueError(f"operands are on {operand.device}, but other arguments are on {device}")


def format_formula(formula: Formula) -> str:
    return "; ".join(f"{Columns('out', span)} = {term}" for span, term in formula)


def reads(term: Term) -> Iterator[Columns]:
    if isinstance(term, Columns):
        yield term
    elif isinstance(term, Call):
        for argument in term.arguments:
            yield from reads(argument)


def width_of(term: Term) -> int:
    if not isinstance(term, Call):
        return len(term.span) if isinstance(term, Columns) else 1
    widths = set(map(width_of, term.arguments))
    if len(widths - {1}) > 1:
        raise ValueError(f"{term.function} is given {' and '.join(map(str, sorted(widths)))} columns")
    return 1 if term.function == "sum" else max(widths)


@functools.lru_cache(256)
def parse_formula(text: str) -> Formula:
    try:
        statements = ast.parse(text).body
    except SyntaxError as error:
        raise ValueError(f"it cannot be read ({error.msg})") from None
    pieces = []
    for statement in statements:
        target = _term(statement.targets[0]) if isinstance(statement, ast.Assign) else None
        if not isinstance(statement, ast.Assign) or not isinstance(target, Columns) or target.name != "out":
            raise ValueError(f"{ast.unparse(statement)} does not assign to columns of out")
        term = _term(statement.value)
        if width_of(term) not in (1, len(target.span)):
            raise ValueError(f"{target} is given {width_of(term)} columns")
        pieces.append((target.span, term))
    return tuple(pieces)


def _term(node: ast.expr) -> Term:
    match node:
        case ast.Constant(int() | float() as number) if math.isfinite(number):
            return float(number)
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)) if math.isfinite(number):
            return -float(number)
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS and len(arguments) == FUNCTIONS[name][0]:
            return Call(name, tuple(map(_term, arguments)))
        case ast.Subscript(ast.Name(name), ast.Slice(ast.Constant(int(start)), ast.Constant(int(stop)), step)):
            every = 1 if step is None else getattr(step, "value", None)
            if isinstance(every, int) and every > 0 and start < stop:
                return Columns(name, range(start, stop, every))
    raise ValueError(f"{ast.unparse(node)} is not a number, a run of columns or a call of {', '.join(FUNCTIONS)}")


def check_formula(name: str, text: str, inputs: Mapping[str, Tensor]) -> None:
    """Checks that the formula gives each column of the row once, and reads only columns that exist."""
    try:
        given, furthest = _extent(text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if given != inputs[ROW].shape[-1]:
        raise ValueError(f"{name} must give each of the row's {inputs[ROW].shape[-1]} columns once")
    for columns in furthest:
        if columns.name not in inputs or columns.span[-1] >= inputs[columns.name].shape[-1]:
            raise ValueError(f"{name} reads {columns}, which is not among its row and operands")


@functools.lru_cache(256)
def _extent(text: str) -> tuple[int, tuple[Columns, ...]]:
    """How many columns it gives, or -1 if it skips or repeats one; and its furthest read of each input."""
    formula = parse_formula(text)
    given = sorted(column for span, _ in formula for column in span)
    read = sorted((columns for _, term in formula for columns in reads(term)), key=lambda columns: columns.span[-1])
    return len(given) if given == list(range(len(given))) else -1, tuple({c.name: c for c in read}.values())


def evaluate_formula(text: str, inputs: Mapping[str, Tensor]) -> Tensor:
    """The rows, in fp32."""
    out = inputs[ROW].new_empty(inputs[ROW].shape, dtype=torch.float32)

    @functools.cache
    def evaluate(term: Term) -> Tensor:
        if isinstance(term, Call):
            return FUNCTIONS[term.function][1](*map(evaluate, term.arguments))
        return term.of(inputs[term.name]).float() if isinstance(term, Columns) else out.new_full((1,), term)

    for span, term in parse_formula(text):
        Columns("out", span).of(out).copy_(evaluate(term))
    return out

"""Turns a formula into the hook with which a kernel computes rows as it loads them: see `steps.queries.load_rows`."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ..ir.formula import ROW, Call, Columns, Term, operand_name, parse_formula, reads, width_of
from ..kernels.launchers import Arguments, strided
from ..kernels.specs import Hook, padded

_CODE = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "tl.div_rn({}, {})",
    "neg": "{} * -1.0",
    "sqrt": "tl.sqrt_rn({})",
    "rsqrt": "tl.rsqrt({})",
    "where": "tl.where({} != 0, {}, {})",
    "bfloat16": "{}.to(tl.bfloat16).to(tl.float32)",
    "float16": "{}.to(tl.float16).to(tl.float32)",
}


class _Lanes(NamedTuple):
    """Where a term's columns lie in a tile: the number of the column in each place, and which places hold one."""

    number: str
    live: str


class _Lines:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self.sources = sources
        self.names: dict[str, str] = {}

    def named(self, code: str) -> str:
        return self.names.setdefault(code, f"v{len(self.names)}")

    def lanes(self, span: range, numbers: str) -> _Lanes:
        column = self.named(f"{numbers}[None, :]")
        tests = ["rows.is_query[:, None]"]
        tests += [f"({column} >= {span.start})"] * (span.start > 0)
        tests += [f"({column} < {span[-1] + 1})"]  # with "<=", Triton would not vectorise the loads
        tests += [f"({column} % {span.step} == {span.start % span.step})"] * (span.step > 1)
        number = self.named(f"{column} - {span.start}") if span.start else column
        number = self.named(f"{number} // {span.step}") if span.step > 1 else number
        return _Lanes(number, self.named(" & ".join(tests)))

    def value(self, term: Term, lanes: _Lanes) -> str:
        if isinstance(term, Columns):
            return self._load(term, lanes)
        if not isinstance(term, Call):
            return self.named(f"tl.full([1, 1], {term!r}, tl.float32)")
        if term.function == "sum":
            width = width_of(term.arguments[0])
            lanes = self.lanes(range(width), f"tl.arange(0, {padded(width)}).to(column.dtype)")
            terms = self.value(term.arguments[0], lanes)
            if width == 1:
                return terms
            return self.named(f"tl.sum(tl.where({lanes.live}, {terms}, 0.0), 1)[:, None]")
        return self.named(_CODE[term.function].format(*(self.value(argument, lanes) for argument in term.arguments)))

    def _load(self, columns: Columns, lanes: _Lanes) -> str:
        source, span = self.sources[columns.name], columns.span
        row = self.named(f"address_of({source}, rows)[:, None]")
        column, live = f"{span.start}", "rows.is_query[:, None]"
        if len(span) > 1:
            column = lanes.number + f" * {span.step}" * (span.step > 1) + f" + {span.start}" * (span.start > 0)
            live = lanes.live
        return self.named(f"tl.load({row} + ({column}) * {source}.by_column, mask={live}, other=0).to(tl.float32)")


def apply_formulas(
    formulas: Mapping[str, str], arguments: Arguments, operands: Sequence[Tensor]
) -> tuple[tuple[Hook, ...], Arguments]:
    """The hooks and the further arguments that give each `Computed` argument its formula."""
    hooks, more = [], Arguments()
    for name, text in formulas.items():
        if text and name in arguments:
            hook, read = _hook(name, text, len(operands))
            hooks.append(hook)
            for place, number in enumerate(read):
                more |= strided(f"{name}_operand{place}", operands[number], "btc")
    return tuple(hooks), more


@functools.cache
def _hook(name: str, text: str, operands: int) -> tuple[Hook, list[int]]:
    """Also the operands that it reads. Each run of columns is computed over the whole tile."""
    formula = parse_formula(text)
    used = {columns.name for _, term in formula for columns in reads(term)}
    read = [number for number in range(operands) if operand_name(number) in used]
    sources = {operand_name(number): f"x.operand[{place}]" for place, number in enumerate(read)}
    lines, tile = _Lines(sources | {ROW: "x"}), "0.0"
    for span, term in formula:
        lanes = lines.lanes(span, "column")
        tile = lines.named(f"tl.where({lanes.live}, {lines.value(term, lanes)}, {tile})")
    body = (*(f"{value} = {code}" for code, value in lines.names.items()), f"return {tile}")
    return Hook(f"{name}_formula", "x, rows, column", body), read

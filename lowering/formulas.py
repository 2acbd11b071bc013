"""Turns a formula into the lines of Triton that compute one field's tile in `write_cache`."""

import functools
from typing import NamedTuple

from ..ir.formula import ROW, Call, Columns, Term, parse_formula, width_of
from ..kernels.source import padded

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
    def __init__(self, field: str, wide: bool) -> None:
        self.field, self.wide = field, wide
        self.names: dict[str, str] = {}

    def named(self, code: str) -> str:
        return self.names.setdefault(code, f"{self.field}_{len(self.names)}")

    def lanes(self, span: range, width: int) -> _Lanes:
        tile = padded(width)
        column = self.named(f"tl.arange(0, {tile})[None, :]" + ".to(tl.int64)" * self.wide)
        tests = ["stored[:, None]"]
        tests += [f"({column} >= {span.start})"] * (span.start > 0)
        tests += [f"({column} <= {span[-1]})"] * (span[-1] + 1 < tile)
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
            lanes = self.lanes(range(width), width)
            terms = self.value(term.arguments[0], lanes)
            if width == 1:
                return terms
            return self.named(f"tl.sum(tl.where({lanes.live}, {terms}, 0.0), 1)[:, None]")
        return self.named(_CODE[term.function].format(*(self.value(argument, lanes) for argument in term.arguments)))

    def _load(self, columns: Columns, lanes: _Lanes) -> str:
        name, span = f"new_{self.field}" if columns.name == ROW else columns.name, columns.span
        row = self.named(f"({name} + batch * {name}_stride_b + token * {name}_stride_t)[:, None]")
        column, live = f"{span.start}", "stored[:, None]"
        if len(span) > 1:
            column = lanes.number + f" * {span.step}" * (span.step > 1) + f" + {span.start}" * (span.start > 0)
            live = lanes.live
        return self.named(f"tl.load({row} + ({column}) * {name}_stride_c, mask={live}, other=0).to(tl.float32)")


@functools.cache
def formula_lines(text: str, field: str, width: int, wide: bool) -> tuple[str, ...]:
    """They define `<field>_tile`, which is 0 beyond `width`. Each run of columns is computed over the whole tile."""
    lines, tile = _Lines(field, wide), "0.0"
    for span, term in parse_formula(text):
        lanes = lines.lanes(span, width)
        tile = lines.named(f"tl.where({lanes.live}, {lines.value(term, lanes)}, {tile})")
    return (*(f"{name} = {code}" for code, name in lines.names.items()), f"{field}_tile = {tile}")

"""Checks one program: it must do as eager does, no pass may crash, and a plain spelling must be lowered."""

import dataclasses
import itertools
from collections import Counter
from typing import NamedTuple

from latentc.ir.op import named_arguments
from latentc.ir.reader import Reader
from latentc.ir.verifier import nodes_of
from tests.generated.comparison import Mismatch, compare
from tests.generated.compiling import Compiled
from tests.generated.inputs import values
from tests.generated.program import EXPANDED, IN_PLACE, PAGED, RANKED, Program, draw
from tests.generated.recording import record

_MAIN_OPS = {"attention": ("mla_attention", "sparse_attention"), "indexer": ("indexer_topk",), "experts": ("moe",)}


class Verdict(NamedTuple):
    lowered: bool  # the op of the program's subject is in the graph
    raised: bool  # as eager did


def runnable(seed):
    """The seed's program and its recording. An effect may leave eager a wrong shape or index, which is no test."""
    for attempt in itertools.count():
        program = draw(seed, attempt)
        try:
            return program, record(program)
        except (RuntimeError, IndexError, ValueError):
            if not program.hazards:
                raise


def check(program, module=None, seed=1):
    """Gives a `Verdict`, or raises a `Mismatch`. `seed` chooses the inputs' values."""
    module = module or record(program)
    compiled = Compiled(program, module)
    # The later calls show that no value of the first was baked in. Only the interpreter makes a call costly.
    calls = (0, seed, seed + 1) if program.kernels == "reference" else (0, seed) if program.dynamo else (seed,)
    raised = False
    for call in calls:
        raised |= compare(program, module, compiled, values(program, call))
        if not compiled.reports:
            raise Mismatch("crash", "no graph came through the passes")
    for report in compiled.reports:
        if report.failure:
            raise Mismatch("crash", report.failure.splitlines()[-1]) from RuntimeError(report.failure)
    ops = sum((report.ops for report in compiled.reports), Counter())
    if _must_lower(program):
        _expect_lowered(program, compiled, ops)
    return Verdict(any(ops[name] for name in _MAIN_OPS[program.subject]), raised)


def shrunk(program, seed, symptom):
    """The program with as many plain choices as leave it failing in the same way."""

    def fails(simpler):
        try:
            check(simpler, seed=seed)
        except Exception as error:
            return isinstance(error, Mismatch) and error.symptom == symptom
        return False

    pending = [list(program.changes)]
    while pending:
        names = pending.pop()
        simpler = dataclasses.replace(program, **{name: getattr(Program, name) for name in names})
        if fails(simpler):
            program = simpler
        elif len(names) > 1:
            pending += [names[: len(names) // 2], names[len(names) // 2 :]]
    return program


def _must_lower(p):
    if p.kinds or p.second_layer:
        return False
    if p.subject != "attention":
        overflows = p.combination == "weighted first" and p.precision == "float16"
        return not overflows if p.subject == "experts" else p.selection in RANKED
    is_recognisable = p.rope or (p.heads > 1 and p.write in IN_PLACE)
    has_key_bias = p.projection in ("bias", "addmm") and p.form in EXPANDED
    return is_recognisable and not (has_key_bias and not p.uses_sdpa and (p.cap or p.sink or p.softmax == "floored"))


def _expect_lowered(p, compiled, ops):
    declined = [str(each) for report in compiled.reports for each in report.declined]
    wanted = {"moe": 1} if p.subject == "experts" else {"indexer_topk": p.selection in RANKED}
    if p.subject == "attention" and p.selection != "gathered":
        wanted["mla_attention" if p.selection == "none" else "sparse_attention"] = 1
    readers = [named_arguments(node) for graph in compiled.graphs for node in nodes_of(graph, Reader)]
    fine = len(compiled.reports) == 1 and all(ops[name] == count for name, count in wanted.items())
    fine &= any(ops[name] for name in _MAIN_OPS[p.subject])
    fine &= all(reader.get("value_cache") is None for reader in readers)
    # The op cannot read a pool whose rows are changed after they are gathered, nor select from part of a cache.
    rotates = p.rope and p.sharing.startswith("rotated") and p.form in EXPANDED
    if not ((rotates and p.write in PAGED) or p.selection == "gathered"):
        fine &= not declined and bool(ops["kv_update"]) == (p.subject != "experts" and p.write in IN_PLACE)
    if not fine:
        raise Mismatch("not lowered", f"it has {dict(ops)} in {len(compiled.reports)} graphs, and declines {declined}")

"""The backend's options."""

import dataclasses
import os
import types
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ..ir import KERNELS
from ..ir import torch_internals as internals
from ..passes import PIPELINE, Pass


@dataclasses.dataclass(frozen=True)
class Options:
    dump_dir: Path | None = None
    strict: bool | Literal["all"] = False
    kernels: str = "auto"
    disable: tuple[str, ...] = ()
    check: bool = False
    compare: bool = False
    batch_invariant: bool = False
    passes: Sequence[Pass] = PIPELINE
    mode: str | None = None  # here too, because torch.compile refuses `mode` together with `options`
    inductor: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, mode: str | None = None, options: Mapping[str, Any] | None = None) -> "Options":
        given = {"mode": mode, "dump_dir": os.environ.get("LATENTC_DUMP") or None, **(options or {})}
        for name in given:
            _expect("option", name, [field.name for field in dataclasses.fields(cls)])
        _expect_type("dump_dir", given["dump_dir"], (str, os.PathLike, type(None)), "a path")
        if given.get("strict") != "all":
            _expect_type("strict", given.get("strict", False), (bool,), 'True, False or "all"')
        for flag in ("check", "compare", "batch_invariant"):
            _expect_type(flag, given.get(flag, False), (bool,), "True or False")
        _expect_type("disable", given.get("disable", ()), (str, list, tuple, set, frozenset), "a list of pass names")
        _expect_type("passes", given.get("passes", ()), (list, tuple), "a list of passes, as from latentc.with_pass")
        for rewrite in given.get("passes", ()):
            _expect_type("an item of passes", rewrite, (types.FunctionType,), "a function of a graph and a context")
        _expect_type("inductor", given.get("inductor", {}), (Mapping,), "a dict of Inductor's options")
        disable = given.get("disable", ())
        given["disable"] = (disable,) if isinstance(disable, str) else tuple(disable)
        given["dump_dir"] = None if given["dump_dir"] is None else Path(given["dump_dir"])
        parsed = cls(**given)
        _expect("value of kernels", parsed.kernels, KERNELS)
        for name in parsed.disable:
            _expect("pass", name, [rewrite.__name__ for rewrite in parsed.passes])
        if parsed.mode is not None:
            _expect("mode", parsed.mode, internals.inductor_modes())
        for name in parsed.inductor:
            if not internals.inductor_option_exists(name):
                raise ValueError(f"latentc: unknown Inductor option {name!r}; see torch._inductor.list_options()")
        return parsed

    def inductor_settings(self) -> dict[str, Any]:
        return internals.inductor_mode(self.mode) | dict(self.inductor)


def with_pass(rewrite: Pass, *, before: str, passes: Sequence[Pass] = PIPELINE) -> tuple[Pass, ...]:
    """A value for the `passes` option, in which `rewrite` runs ahead of the pass named `before`."""
    names = [each.__name__ for each in passes]
    _expect("pass", before, names)
    return (*passes[: names.index(before)], rewrite, *passes[names.index(before) :])


def _expect(what: str, given: Any, valid: Collection[str]) -> None:
    if not isinstance(given, str) or given not in valid:
        raise ValueError(f"latentc: unknown {what} {given!r}; valid ones: {', '.join(valid)}")


def _expect_type(name: str, given: Any, kinds: tuple[type, ...], description: str) -> None:
    if not isinstance(given, kinds):
        raise ValueError(f"latentc: {name} is {given!r}; it must be {description}")

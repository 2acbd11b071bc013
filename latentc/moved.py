"""Keeps the import paths of earlier releases working."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_FOLDERS = {
    "driver": "backend inductor options retrace rewrite runtime.plain_steps",
    "inspection": "demo dumps explain notes page report survey",
    "integrations": "hf weightless",
    "passes.analysis": "passes.paging.gathers",
    "lowering.distributed": "ir.collectives ir.policy",
    "passes.experts": " ".join(f"passes.parallel.{name}" for name in ("match_moe", "mlps", "permutations", "routing")),
}
MOVED = {
    "latentc.ir.moe_exchange": "latentc.lowering.distributed.experts",
    "latentc.passes.parallel.experts": "latentc.passes.experts.layers",
    **{f"latentc.{old}": f"latentc.{new}.{old.split('.')[-1]}" for new in _FOLDERS for old in _FOLDERS[new].split()},
}


class _Redirect(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def redirect_imports() -> None:
    sys.meta_path.insert(0, _Redirect())
    # Imported on demand, this module would take the place of the function `latentc.explain`.
    sys.modules["latentc.explain"] = importlib.import_module(MOVED["latentc.explain"])

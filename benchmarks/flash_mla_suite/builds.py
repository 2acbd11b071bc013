"""Puts a case's kernels into Triton's cache, without the memory that running it would take."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from latentc.ir import MlaAttention, SparseAttention
from latentc.ir.torch_internals import settle_assembler
from latentc.kernels.launchers import RecordingLauncher
from latentc.lowering.dispatch import run_with

from .cases import Case
from .inputs import draw


class _Building(TorchDispatchMode):
    def __init__(self, compiler: RecordingLauncher) -> None:
        super().__init__()
        self._compiler = compiler

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in (MlaAttention, SparseAttention):
            if function is kind.overload:
                return run_with(kind.called_with(*args, **kwargs or {}), self._compiler)
        return function(*args, **kwargs or {})


def build_kernels(case: Case, compiler: RecordingLauncher) -> None:
    settle_assembler()
    problem = draw(case, torch.device("meta"), torch.float32)
    with _Building(compiler):
        problem.call("auto")

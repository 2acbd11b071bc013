"""Builds a graph's kernels while Inductor compiles the rest, so that the first call finds them in Triton's cache."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from torch import fx

from ..ir import Op, op_class
from ..ir.op import named_arguments
from ..ir.torch_internals import example_of, settle_assembler
from ..ir.verifier import nodes_of
from ..kernels import binary_cache, triton_internals
from ..kernels.launchers import Arguments, Grid, RecordingLauncher
from ..kernels.source import Kernel
from ..kernels.targets import Target
from .preview import Preview


class _Builder(RecordingLauncher):
    def __init__(self, target: Target, card: int, threads: ThreadPoolExecutor, started: set[Kernel]) -> None:
        super().__init__(target)
        self._card, self._threads, self._started = card, threads, started

    def run(self, kernel: Kernel, grid: Grid, arguments: Arguments) -> None:
        if kernel not in self._started:
            self._started.add(kernel)
            with binary_cache.in_use(self._card):
                build = binary_cache.in_use(self._card)(triton_internals.builder_for_launch())
            # Nobody reads the outcome: a build that fails here fails again at its launch, which handles it.
            self._threads.submit(build, kernel.function, self.target.arch, arguments, kernel.options)


@contextlib.contextmanager
def building_kernels(graph: fx.Graph) -> Iterator[None]:
    """For a lowered graph. The builds have ended when the block does."""
    started: set[Kernel] = set()
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1), "latentc") as threads:
        for node in nodes_of(graph, Op):
            kind, given = op_class(node), named_arguments(node)
            if kind is not None and given.get("kernels") == "triton":
                op = kind(**fx.map_arg(given, example_of))
                settle_assembler()
                # Sizes may be unknown, or refused by a lowering. Then the call itself builds, or raises.
                with contextlib.suppress(Exception):
                    preview = Preview(op)
                    preview.run(_Builder(preview.target, op.device.index or 0, threads, started))
        yield

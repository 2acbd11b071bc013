"""A kernel's source, as a dump shows it, is whole."""

import ast
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch

from latentc.kernels import triton_internals
from latentc.kernels.launchers import InterpretingLauncher, RecordingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import run_with
from tests.cases import assert_attention, attention_case


def loaded(kernel, folder):
    (path := folder / f"{kernel.identifier}.py").write_text(kernel.source)
    return runpy.run_path(str(path))[kernel.spec.name]


def test_a_dumped_kernel_runs_by_itself(tmp_path):
    class FromFiles(InterpretingLauncher):
        def run(self, kernel, grid, arguments):
            triton_internals.interpret(loaded(kernel, tmp_path), grid, arguments)

    op, want = attention_case(lengths=(700,), softcap=3.0, fp8=True)
    assert_attention(run_with(op, FromFiles()), want, torch.float32)
    assert len(list(tmp_path.glob("*.py"))) == 2


@pytest.mark.slow
def test_a_dumped_hopper_kernel_builds_by_itself(tmp_path):
    class FromFiles(RecordingLauncher):
        def run(self, kernel, grid, arguments):
            self.launches.append(
                triton_internals.cross_compile(loaded(kernel, tmp_path), 90, arguments, kernel.options)
            )

    launcher = FromFiles(TARGETS[90])
    run_with(
        attention_case(latent=512, rope=64, heads=64, page_size=64, dtype=torch.bfloat16, oracle=False)[0], launcher
    )
    assert "wgmma" in launcher.launches[0].asm["ptx"]


def test_no_two_definitions_share_a_name():
    """A dump puts those of several files into one."""
    files = (Path(__file__).parents[2] / "kernels").glob("*/*.py")
    nodes = [node for path in files for node in ast.parse(path.read_text()).body]
    names = Counter(node.targets[0].id if isinstance(node, ast.Assign) else getattr(node, "name", "") for node in nodes)
    assert [name for name, count in names.items() if name and count > 1] == []

"""Kernels are built ahead of the first call, exactly as it will ask for them."""

import torch

from latentc.ir import KvUpdate
from latentc.ir.op import EXECUTORS
from latentc.ir.verifier import nodes_of
from latentc.kernels import triton_internals
from latentc.kernels.launchers import CrossCompiler
from latentc.kernels.targets import TARGETS
from latentc.lowering import preview, run_with
from latentc.lowering.prebuild import building_kernels
from latentc.testing import Rewritten
from tests.fusion.test_fuse_cache_writes import operands, step


def test_the_first_call_builds_nothing_more(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    chosen = []
    monkeypatch.setattr("torch._inductor.runtime.compile_tasks._set_triton_ptxas_path", lambda: chosen.append(True))
    monkeypatch.setattr(preview, "target_of", lambda device: TARGETS[90])
    monkeypatch.setattr(triton_internals, "builder_for_launch", lambda: triton_internals.cross_compile)
    rewritten, given = Rewritten(step()), operands(torch.bfloat16)
    rewritten(*given)
    (node,) = nodes_of(rewritten.graphs[-1], KvUpdate)
    node.update_kwarg("kernels", "triton")
    with building_kernels(rewritten.graphs[-1]):
        pass
    (built,) = tmp_path.rglob("*.cubin")
    # Inductor may switch to torch's ptxas halfway through, and the next process would then miss the cache.
    assert chosen

    compiler = CrossCompiler(TARGETS[90])
    monkeypatch.setattr(EXECUTORS[KvUpdate], "execute", lambda op: run_with(op, compiler))
    rewritten(*given)
    assert compiler.binaries and list(tmp_path.rglob("*.cubin")) == [built]

"""What the kernels of an absorbed attention read before they wait for the launch before them."""

import dataclasses

import pytest
import torch

from latentc.kernels.launchers import CrossCompiler, RecordingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import run_with
from tests.cases import attention_case
from tests.kernels.machine_code import disassemble

STEP = dict(heads=16, latent=512, rope=64, page_size=64, dtype=torch.bfloat16, projected=(128, 128), oracle=False)


def test_only_the_value_projection_loads_weights_before_its_wait():
    compiler = CrossCompiler(TARGETS[90])
    run_with(attention_case(**STEP)[0], compiler)
    loads = [
        ["LDG" in part for part in disassemble(binary).split("ACQBULK")]
        for launch, binary in zip(compiler.launches, compiler.binaries, strict=True)
        if launch.kernel.spec.name == "project_heads"
    ]
    assert loads == [[False, True], [True, True]]


@pytest.mark.parametrize(
    ("settings", "is_early"),
    [
        ({}, True),
        (dict(lengths=(90,), queries=2), True),
        (dict(projected=None), False),
        (dict(lengths=(9,) * 33), False),
        (dict(queries=2), False),
        (dict(selected=64), False),
    ],
    ids=["a step", "drafts", "no projection", "a library's product", "queries that may be copied", "resolved indices"],
)
def test_the_plan_is_early_only_after_our_own_projection(settings, is_early):
    flags = []

    class Noting(RecordingLauncher):
        def run(self, kernel, grid, arguments):
            flags.extend([arguments["is_early"]] if "is_early" in arguments else [])

    run_with(attention_case(**STEP | settings)[0], Noting(TARGETS[90]))
    assert flags == [is_early]


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(100,), (700, 3000, 64)])
def test_a_captured_step_sees_what_was_written_just_before_it(lengths):
    op, _ = attention_case(**STEP, lengths=lengths)
    op = dataclasses.replace(op, **{name: each.cuda() for name, each in op.tensors().items()})
    op = dataclasses.replace(op, key_end=op.key_end.contiguous())
    ends = [(op.key_end - 7 * turn).clamp_min(1) for turn in range(8)]

    def steps(between):
        results = []
        for end in ends:
            op.value_weight.neg_()
            torch.add(end, 0, out=op.key_end)
            between()
            results.append(op.overload(**vars(op))[0])
        return torch.stack(results)

    want = steps(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = steps(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(got, want)

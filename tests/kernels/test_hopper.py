"""The warp-specialised schedules: when they are picked, that they build, and on sm_90 that they are right."""

import contextlib
import dataclasses
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton

from latentc.kernels import launchers, triton_internals
from latentc.kernels.launchers import CrossCompiler, RecordingLauncher
from latentc.kernels.source import Kernel
from latentc.kernels.targets import TARGETS, target_of
from latentc.lowering import attention_kernel, hopper, plans, run_with
from tests.cases import (
    EXTREMES,
    Runner,
    assert_attends,
    assert_attention,
    assert_near,
    assert_ramp,
    assert_selection,
    attention_case,
    indexer_case,
)
from tests.parallel.moe_cases import moe_case, moe_oracle

V3 = dict(latent=512, rope=64, heads=64, page_size=64, dtype=torch.bfloat16, scale=0.07, lengths=(37, 700, 0, 128))
PREFILL = dict(projected=(128, 128), form="expanded", heads=3, queries=300, lengths=(300, 700, 20))
CASES = {
    "decode": {},
    "one buffer, fp16": dict(one_buffer=True, heads=128, dtype=torch.float16),
    "contiguous, no split": dict(page_size=None, lengths=(300,) * 9, queries=8, heads=128),
    "many splits": dict(lengths=(9000,), page_size=128, sinks=True),
    "drafts, left padding": dict(heads=16, queries=3, left_pad=70, sinks=True, softcap=2.0, lengths=(100, 50)),
    "ragged, holes": dict(heads=40, queries=[1, 9, 0, 2], mask="holes"),
    "additive mask": dict(mask="additive", page_size=None),
    "latent 256, no rope": dict(latent=256, rope=0, heads=40),
    "pages of 16": dict(page_size=16, left_pad=5),
    "8-bit": dict(fp8=True),
    "8-bit, fp16, no rope": dict(fp8=True, dtype=torch.float16, rope=0),
    "more sequences than a warp plans": dict(lengths=(70, 300, 1, 0) * 33),
    "more sequences than programs": dict(lengths=(70, 900, 1, 260) * 18, heads=128),
    "sparse": dict(selected=500, queries=2),
    "sparse, additive mask": dict(selected=200, mask="additive", page_size=None, heads=128),
    "sparse, 8-bit": dict(selected=500, fp8=True, lengths=(600,), queries=70, heads=128),
    "few rows": dict(heads=16, sinks=True),
    "few rows, fp16, one buffer": dict(heads=3, one_buffer=True, dtype=torch.float16, softcap=2.0),
    "few rows, one sequence": dict(heads=16, lengths=(9000,), page_size=None),
    "few rows, drafts, left padding": dict(heads=10, queries=3, left_pad=70, lengths=(100, 50, 800), mask="holes"),
    "few rows, many blocks a program": dict(heads=16, lengths=(70, 400, 1, 0, 260) * 70),
    "few rows, more sequences than are balanced": dict(heads=5, lengths=(70, 130) * 260, page_size=None),
    "few rows, ragged": dict(heads=16, queries=[1, 0, 9, 1] + [1] * 12, lengths=(70, 9, 900, 1) * 4),
    "few rows, additive mask": dict(heads=32, mask="additive", page_size=None),
    "few rows, latent 256, no rope": dict(heads=20, latent=256, rope=0),
    "few rows, pages of 16": dict(heads=16, page_size=16, left_pad=5, lengths=(37, 300, 0, 128) * 40),
    "few rows, sparse": dict(heads=16, selected=500, queries=2, mask="additive"),
    "prefill": PREFILL,
    "prefill, no split": PREFILL | dict(heads=32, left_pad=140, sinks=True, page_size=None),
    "prefill, many blocks a program": PREFILL | dict(heads=70, lengths=(300, 0, 900), left_pad=140),
    "prefill, ragged, holes": PREFILL | dict(queries=[200, 1, 20], mask="holes", dtype=torch.float16),
    "prefill, width 64, no rope": PREFILL | dict(projected=(64, 64), rope=0, softcap=3.0, mask="additive"),
    "sparse by masking": PREFILL | dict(selected=100),
}
INDEXER = dict(heads=64, width=128, page_size=64, dtype=torch.bfloat16, k=64, queries=20, lengths=(37, 5000, 20))
EIGHT_BIT = dict(fp8=True, fp8_query=True)
INDEXERS = {
    "bf16": {},
    "8-bit": EIGHT_BIT,
    "8-bit, pages of 16, ragged": EIGHT_BIT | dict(page_size=16, queries=[1, 40, 0]),
    "fp16, 20 heads, contiguous, left padding": dict(dtype=torch.float16, heads=20, page_size=None, left_pad=70),
}
EXPERTS = dict(tokens=700, experts=5, top_k=3, size=384, width=128, shared=256, dtype=torch.bfloat16)
EXPERT_LAYERS = {
    "shared": {},
    "fp16, limited, none shared": dict(dtype=torch.float16, limit=0.5, activation="gelu", shared=0),
    "many tiles a program": dict(tokens=3001, experts=40, top_k=6, size=512, width=384),
}
BUILT_WITHOUT_A_CARD = [
    *(pytest.param(name, marks=pytest.mark.smoke) for name in ("decode", "prefill", "few rows, sparse")),
    "ragged, holes", "pages of 16", "sparse, 8-bit", "sparse by masking", "few rows, drafts, left padding",
]  # fmt: skip


def kernels_for(op, arch=90):
    recorder = RecordingLauncher(TARGETS[arch])
    run_with(op, recorder)
    return [launch.kernel.spec.name for launch in recorder.launches]


def is_special(names):
    return any(name.startswith("hopper_") for name in names)


@pytest.fixture
def on_hopper(monkeypatch):
    """Runs an op on the card, and fails if a Hopper schedule gave way to a portable one."""
    if reason := hopper.obstacle(target_of(torch.device("cuda", 0))):
        pytest.skip(reason)
    launched, launch = set(), launchers.CardLauncher.run

    def launch_and_note(self, kernel, *rest):
        relaunch = launch(self, kernel, *rest)
        launched.add(kernel.spec.name)
        return relaunch

    def run(op):
        launched.clear()
        result = Runner("triton")(op)
        wanted = {name for name in kernels_for(op) if name.startswith("hopper_")}
        assert wanted and wanted <= launched
        return result

    monkeypatch.setattr(launchers.CardLauncher, "run", launch_and_note)
    return run


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_oracle(on_hopper, case):
    op, want = attention_case(**V3 | case)
    first = assert_attends(on_hopper, op, want)
    # A missing barrier would show as a result that varies.
    assert all(torch.equal(Runner("triton")(op)[0], first[0]) for _ in range(5))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.get("mask") != "additive"])
def test_every_visible_key_is_read_once(on_hopper, name):
    op, want = attention_case(**V3 | CASES[name] | dict(sinks=False), ramp=True)
    assert_ramp(on_hopper(op), want, op.q.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["decode", "few rows", "prefill"])
@pytest.mark.parametrize("extreme", EXTREMES.values(), ids=EXTREMES)
def test_extreme_arguments(on_hopper, name, extreme):
    assert_attends(on_hopper, *attention_case(**V3 | CASES[name] | extreme))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:latentc uses its slower")
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("few rows,")])
def test_the_portable_kernels_match_the_oracle_too(name, monkeypatch):
    monkeypatch.setattr(hopper, "obstacle", lambda target: "it is a test")
    assert_attends(Runner("triton"), *attention_case(**V3 | CASES[name]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["decode", "sparse, 8-bit", "few rows", "few rows, sparse", "prefill"])
def test_64_bit_offsets(name, monkeypatch):
    monkeypatch.setattr(attention_kernel, "needs_wide_offsets", lambda _: True)
    assert_attends(Runner("triton"), *attention_case(**V3 | CASES[name]))


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [3e-7, 0.37, 1.0, 127.9, 5000.3])
def test_every_8_bit_code_is_widened(scale):
    # Each sequence has one key, whose latent is then the result.
    op, _ = attention_case(**V3 | dict(fp8=True, lengths=(1, 1), page_size=None), oracle=False)
    op.q.zero_()
    codes = torch.arange(512).to(torch.uint8)
    op.latent_cache[:, 0, :512] = torch.stack([codes.where(codes & 127 != 127, 0), codes])
    op.latent_cache[:, 0, 512:528] = torch.full((4,), scale).view(torch.uint8)
    out = Runner("triton")(op)[0].float()
    want = op.latent_cache[0, 0, :512].view(torch.float8_e4m3fn).float() * scale
    torch.testing.assert_close(out[0, 0], want.expand(64, -1), rtol=2**-8 + 2**-14, atol=0)
    assert out[1].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["few rows", "many splits"])
@pytest.mark.parametrize(
    ("splits", "tiles"), [*((n, n) for n in (2, 3, 5, 9, 17, 33, 65, 128)), (64, 1), (64, 3), (9, 10)]
)
def test_the_merge_takes_every_split_that_has_keys(on_hopper, name, splits, tiles, monkeypatch):
    monkeypatch.setattr(plans, "split_count", lambda *_: splits)
    op, want = attention_case(**V3 | CASES[name] | dict(lengths=(64 * tiles - 9,)))
    assert_attends(lambda op: Runner("triton")(op, checks=False), op, want)
    assert "hopper_merge_splits" in kernels_for(op)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sparse", "few rows, sparse"])
@pytest.mark.parametrize("selected", [40, 700])
def test_an_unrounded_output_is_nearer_than_any_rounded_one(on_hopper, name, selected):
    # Equal scores leave the probabilities exact.
    op, (want, _) = attention_case(**V3 | CASES[name] | dict(selected=selected, mask=None, scale=0.0))
    out, _ = on_hopper(dataclasses.replace(op, unrounded=True))
    assert out.dtype == torch.float32 and not out[2].any()
    assert 4 * (out - want).norm() < (want.bfloat16() - want).norm()


@pytest.mark.gpu
def test_scores_that_keep_rising():
    op, _ = attention_case(**V3 | dict(lengths=(20_000,) * 2, page_size=None), oracle=False)
    op.q_rope.fill_(1)
    op.rope_cache.add_(torch.linspace(0, 200, op.rope_cache.shape[1])[:, None])
    want = dataclasses.replace(op, q=op.q.double(), q_rope=op.q_rope.double()).reference()
    assert_attention(Runner("triton")(op), want, op.q.dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("case", INDEXERS.values(), ids=INDEXERS)
def test_an_indexers_prefill_matches_the_oracle(on_hopper, case):
    op, scores = indexer_case(**INDEXER | case)
    # Hopper's FP8 products accumulate in about 13 bits.
    assert_selection(on_hopper(op), scores, op.k, 1e-3 if case.get("fp8") else 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("case", EXPERT_LAYERS.values(), ids=EXPERT_LAYERS)
def test_the_experts_prefill_matches_the_oracle(on_hopper, case):
    op = moe_case(**EXPERTS | case)
    # One expert gets no row, and some rows get no expert.
    op.expert_ids[op.expert_ids == 1] = -1
    assert_near(on_hopper(op).cpu(), moe_oracle(op), op.hidden.dtype)


@pytest.mark.parametrize("case", EXPERT_LAYERS.values(), ids=EXPERT_LAYERS)
@pytest.mark.quick("[shared]")
def test_the_experts_prefill_builds_where_the_widths_are_whole_tiles(case):
    op, compiler = moe_case(**EXPERTS | case), CrossCompiler(TARGETS[90])
    run_with(op, compiler)
    assert [launch.kernel.spec.gluon for launch in compiler.launches] == [False, True, True, False]
    assert not is_special(kernels_for(op, 80)) and not is_special(kernels_for(moe_case(**EXPERTS | dict(width=96))))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick("[decode]", "[prefill]")
def test_picked_on_sm_90_alone(name):
    op, _ = attention_case(**V3 | CASES[name], oracle=False)
    assert is_special(kernels_for(op))
    assert any("few_rows" in kernel for kernel in kernels_for(op)) == name.startswith("few rows")
    assert not is_special(kernels_for(op, 80) + kernels_for(op, 100))
    assert not any("few_rows" in kernel for kernel in kernels_for(dataclasses.replace(op, batch_invariant=True)))


@pytest.mark.parametrize("heads", [16, 128])
def test_the_batch_size_does_not_change_the_kernels(heads):
    recorder = RecordingLauncher(TARGETS[90])
    for batch in (1, 2, 3, 16, 17):
        run_with(attention_case(**V3 | dict(heads=heads, lengths=(600,) * batch), oracle=False)[0], recorder)
    assert len({launch.kernel.identifier for launch in recorder.launches}) == 2


@pytest.mark.parametrize("name", BUILT_WITHOUT_A_CARD)
@pytest.mark.quick("[decode]", "[prefill]", "few rows, drafts")
def test_builds_within_shared_memory(name):
    compiler = CrossCompiler(TARGETS[90])
    run_with(attention_case(**V3 | CASES[name], oracle=False)[0], compiler)
    assert is_special(launch.kernel.spec.name for launch in compiler.launches)
    for launch, binary in zip(compiler.launches, compiler.binaries, strict=True):
        if launch.kernel.spec.hints_copies:
            copies = re.findall(r"cp\.async\.bulk\.tensor.*", binary.asm["ptx"])
            assert bool(copies) == launch.kernel.spec.bulk_copies and all("cache_hint" in copy for copy in copies)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decode", "few rows", "prefill"])
def test_builds_with_a_bias_sinks_and_a_huge_cap(name):
    compiler, extras = CrossCompiler(TARGETS[90]), dict(mask="additive", sinks=True, softcap=1e6)
    run_with(attention_case(**V3 | CASES[name] | extras, oracle=False)[0], compiler)
    assert is_special(launch.kernel.spec.name for launch in compiler.launches)


@pytest.mark.filterwarnings("ignore:latentc uses its slower")
@pytest.mark.parametrize("name", [pytest.param("prefill", marks=pytest.mark.smoke), "sparse by masking"])
def test_the_portable_prefill_copies_whole_tiles_on_sm_90(name, monkeypatch):
    monkeypatch.setattr(hopper, "obstacle", lambda target: "it is a test")
    compiler = CrossCompiler(TARGETS[90])
    run_with(attention_case(**V3 | CASES[name], oracle=False)[0], compiler)
    assert [
        "cp.async.bulk" in binary.asm["ptx"] for binary in compiler.binaries if binary.name == "causal_prefill"
    ] == [True]


@pytest.mark.slow
def test_interpreting_first_leaves_gluon_usable():
    script = (
        "import torch, latentc; "
        "latentc.ops.cache_slots(torch.zeros(1, 1).long(), [], 4, kernels='interpret'); "
        "from triton.experimental.gluon import language; "
        "assert 'interpreter' not in language.program_id.__wrapped__.__code__.co_filename"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_unaligned_rows_take_the_portable_schedule():
    op, _ = attention_case(**V3, oracle=False)
    shifted = torch.zeros(*op.q.shape[:3], 513, dtype=op.q.dtype)[..., 1:]
    assert not is_special(kernels_for(dataclasses.replace(op, q=shifted)))


def test_a_gluon_that_lacks_a_part_takes_the_portable_schedule_with_a_warning(monkeypatch):
    monkeypatch.delattr("triton.experimental.gluon.language.warp_specialize")
    monkeypatch.setattr(triton_internals, "_gluon_spellings", triton_internals._gluon_spellings.__wrapped__)
    with pytest.warns(UserWarning, match="portable kernels: the Gluon of Triton .* has no warp_specialize"):
        assert not is_special(kernels_for(attention_case(**V3, oracle=False)[0]))


def test_a_release_that_has_every_part_needs_no_listing(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "9.1.0")
    monkeypatch.setattr(triton_internals, "_gluon_spellings", triton_internals._gluon_spellings.__wrapped__)
    assert is_special(kernels_for(attention_case(**V3, oracle=False)[0]))


def test_a_gluon_kernel_that_fails_to_build_gives_way_with_one_warning(monkeypatch):
    launched = []

    class Function:
        def __init__(self, kernel):
            self.spec = kernel.spec

        def __getitem__(self, grid):
            if self.spec.gluon:
                raise RuntimeError("PassManager::run failed")
            return lambda *_, **__: launched.append(self.spec.name) or mock.MagicMock()

    monkeypatch.setattr(Kernel, "function", property(Function))
    monkeypatch.setattr(launchers, "target_of", lambda _: TARGETS[90])
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    launcher, (op, _) = launchers.CardLauncher(torch.device("cpu")), attention_case(**V3, oracle=False)
    with pytest.warns(UserWarning, match=r"cannot build hopper_split_decode \(PassManager") as warned:
        for _ in range(2):
            run_with(op, launcher)
    assert len(warned) == 1 and launched.count("split_decode") == 2


@pytest.mark.smoke
def test_the_64_row_schedule_gets_the_assembler_of_older_cards(tmp_path):
    compiler, tools = CrossCompiler(TARGETS[90]), triton.knobs.nvidia
    run_with(attention_case(**V3, oracle=False)[0], compiler)
    (tmp_path / "kernel.cubin").write_bytes(compiler.binaries[0].kernel)
    header = subprocess.check_output([tools.cuobjdump.path, "--dump-elf", tmp_path / "kernel.cubin"], text=True)
    assert re.search(rf"toolkit\W+{tools.ptxas.version.replace('.', '[.]?')}", header, re.IGNORECASE)

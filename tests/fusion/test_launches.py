"""The passes that save a decode step's launches outside the cache write."""

import importlib

import pytest
import torch
import torch.nn.functional as F

import latentc
from latentc.ir import IndexerTopk, Project
from latentc.ir.counters import AdvanceCounters
from latentc.kernels.launchers import CrossCompiler, InterpretingLauncher, RecordingLauncher
from latentc.kernels.targets import TARGETS
from latentc.lowering import project, run_with
from latentc.testing import Rewritten, check_rewrite
from tests import families
from tests.cases import assert_near
from tests.models.stepping import cache_tensors, compare_steps
from tests.passes import programs
from tests.passes.programs import targets
from tests.runtime.helpers import model_of, needs_latent, tokens

BF16 = torch.bfloat16
TILES = project.NARROW, project.WIDE, project.DEEP, project.SMALLEST


def projection(count, width, outputs, dtype=BF16, device="cpu"):
    rows, *weights = (torch.randn(size, width, device=device).to(dtype) for size in (count, *outputs))
    return Project(rows=rows, weights=weights)


def assert_projected(op, outs):
    for weight, out in zip(op.weights, outs, strict=True):
        assert_near(out, op.rows.double() @ weight.double().T, op.rows.dtype)


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("sizes", [(1, 1024, (70, 1)), (35, 600, (16, 0, 33, 5), torch.float16)])
def test_each_tile_projects_by_every_weight(tile, sizes):
    op = projection(*sizes)
    outs = op.empty_outputs()
    project.run_tiles(op, tile, outs, InterpretingLauncher())
    assert_projected(op, outs)


@pytest.mark.parametrize(("tile", "arch"), list(zip(TILES, (90, 90, 90, 120), strict=True)))
def test_each_tile_builds_and_copies_ahead(tile, arch):
    op, compiler = projection(32, 1024, (64, 16)), CrossCompiler(TARGETS[arch])
    project.run_tiles(op, tile, op.empty_outputs(), compiler)
    assert "cp.async.cg" in compiler.binaries[0].asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(4, 7168, (1536, 576, 128, 64)), (20, 1000, (18000, 77)), (2, 4096, (70000,))])
def test_projections_on_a_card(sizes):
    op = projection(*sizes, device="cuda")
    assert_projected(op, latentc.ops.project(op.rows, op.weights))


def test_a_weight_of_another_width_is_named():
    with pytest.raises(ValueError, match=r"weights has shape \[3, 5\]; expected \[outputs, 4\]"):
        latentc.ops.project(torch.ones(1, 4, dtype=BF16), [torch.ones(3, 5, dtype=BF16)])


def beside_a_write(function):
    """Graphs without any counted op are left as they are."""

    def step(*args):
        latentc.ops.kv_update(torch.zeros(1, 1, 4), None, torch.ones(1, 4), None, torch.zeros(1, dtype=torch.int64))
        return function(*args)

    return step


def three(x, a, b):
    return F.linear(x, a), F.linear(x, b).add_(1), F.linear(x, a, b[:, 0])


def changing(position):
    def step(*args):
        first = F.linear(args[0], args[1])
        args[position].neg_()
        return first, F.linear(args[0], args[2])

    return step


@pytest.mark.parametrize(
    ("function", "count", "merged"),
    [
        (three, 3, [2]),
        (three, 17, []),
        (changing(0), 3, []),
        (changing(2), 3, []),
        (lambda x, a, b: (F.linear(x, a), F.linear(x, b * 2)), 3, []),
    ],
)
def test_which_projections_merge(function, count, merged):
    given = (torch.randn(shape).bfloat16() for shape in ((2, count, 8), (5, 8), (5, 8)))
    rewritten = check_rewrite(beside_a_write(function), *given, tolerance=0)
    assert [len(call["weights"]) for call in rewritten.calls(Project)] == merged


@pytest.mark.parametrize(("count", "outputs", "taken"), [(2, 2048, 1), (2, 2000, 0), (20, 2048, 0), (20, 5120, 1)])
def test_a_projection_alone_needs_many_outputs(count, outputs, taken):
    given = (torch.randn(size, 8).bfloat16() for size in (count, outputs))
    assert len(check_rewrite(beside_a_write(F.linear), *given, tolerance=0).calls(Project)) == taken


@pytest.mark.parametrize(("queries", "taken"), [(1, 1), (5, 0)])
def test_a_symbolic_batch_counts_as_small_in_a_step_alone(queries, taken):
    def step(weight, q, *rest):
        return programs.sdpa(q, *rest), F.linear(q[:, 0, :, :8].bfloat16(), weight)

    rewritten, weight = Rewritten(step, dynamic=None), torch.randn(2048, 8).bfloat16()
    for batch in (40, 2, 70):
        given = weight, *programs.operands(batch, queries)
        torch.testing.assert_close(rewritten(*given), step(*given))
    assert len(rewritten.graphs) == 2 and len(rewritten.calls(Project)) == taken


def test_many_rows_are_left_to_the_library():
    op, recorder = projection(33, 64, (16, 5)), RecordingLauncher(TARGETS[90])
    assert_projected(op, run_with(op, recorder))
    assert not recorder.launches


@pytest.mark.parametrize(("outputs", "length"), [((768, 256), 4096), ((3072, 576), 1136)])
def test_a_prefetch_takes_the_start_of_every_row_within_its_budget(outputs, length):
    class Noting(RecordingLauncher):
        def run(self, kernel, grid, arguments):
            self.launches.append(arguments)

    op, launchers = projection(1, 2048, outputs, device="meta"), [Noting(TARGETS[arch]) for arch in (90, 80)]
    for launcher in launchers:
        run_with(op, launcher)
    (hopper,), (ampere,) = (launcher.launches for launcher in launchers)
    runs = [[hopper[f"ahead{number}_{part}"] for part in ("count", "stride_r", "length")] for number in range(2)]
    assert runs == [[count, 4096, length] for count in outputs] and "ahead0" not in ampere


def test_changed_weights_are_followed():
    x, a, b = (torch.randn(5, 8).bfloat16() for _ in range(3))
    rewritten = Rewritten(beside_a_write(three))
    rewritten(x, a, b)
    b.normal_()
    torch.testing.assert_close(rewritten(x, a, b), three(x, a, b))
    assert len(rewritten.graphs) == 1 and rewritten.calls(Project)


def test_only_counters_that_nothing_reads_afterwards_wait():
    def step(a, b, c, d):
        before = a * 2
        for counter in (a, b, c):
            counter.add_(3)
        d.add_(1)
        return before, c * 2

    rewritten = check_rewrite(beside_a_write(step), *map(torch.tensor, range(4)))
    assert [(len(call["counters"]), call["step"]) for call in rewritten.calls(AdvanceCounters)] == [(2, 3)]


def test_one_of_several_results_may_feed_many_ops():
    def step(first, second, rows, keys):
        slots = keys.topk(2).indices
        for cache in (first, second):
            latentc.ops.kv_update(cache, None, rows, None, slots)

    rewritten = check_rewrite(step, *torch.zeros(2, 1, 5, 4), torch.randn(2, 4), torch.randn(5))
    assert rewritten.ops == {"kv_update": 2} and not rewritten.declined


def test_reshapes_that_copy_or_are_written_keep_their_meaning():
    def step(x):
        copy = x.T.reshape(6, 4).reshape(24)
        view = x.reshape(2, 12).reshape(24).reshape(4, 6)
        view.mul_(2)
        return copy.reshape(4, 6), view, x.view(torch.int32).reshape(4, 6)

    check_rewrite(beside_a_write(step), torch.randn(4, 6), tolerance=0)


@pytest.mark.parametrize("settings", [{}, {"right": True, "out_int32": True}, {"side": "right"}])
@pytest.mark.parametrize(("stride", "searches"), [(1, 0), (2, 1)])
def test_a_search_in_consecutive_integers_is_arithmetic(stride, searches, settings):
    def step(starts, sought):
        ordered = torch.arange(-4, 9, stride) + starts + 1
        starts.add_(5)
        return torch.searchsorted(ordered, sought, **settings)

    sought = torch.tensor([-(2**63), *range(-9, 16), 2**63 - 1]).repeat(2, 1)
    rewritten = check_rewrite(beside_a_write(step), torch.tensor([[3], [-2]]), sought, tolerance=0)
    assert targets(rewritten).count("searchsorted") == searches


@needs_latent
def test_a_paged_indexer_needs_no_mask_or_search():
    model = model_of("deepseek_v32", num_hidden_layers=1)
    cache, rewritten = latentc.PagedCache(model, 64, 32, page_size=16), Rewritten(model)
    for forward, count in ((model, 11), (rewritten, 1)):
        forward(torch.tensor([tokens(count, 0)]), **families.cache_argument(model, cache))
    assert [call.get("mask") for call in rewritten.calls(IndexerTopk)] == [None]
    assert not {"searchsorted", "rank_selection"} & set(targets(rewritten))


@pytest.mark.parametrize(
    ("rows", "outputs", "dtype", "left"),
    [((4, 1), 24, torch.float32, 0), ((3,), 5, BF16, 0), ((), 5, torch.float16, 0), ((4,), 513, torch.float32, 1)],
)
def test_a_narrow_projection_is_a_sum_of_products(rows, outputs, dtype, left, monkeypatch):
    monkeypatch.setattr(importlib.import_module("latentc.passes.fusion.sum_narrow_projections"), "DEVICES", ("cpu",))
    # Small integers, whose products overflow fp16 though their sums do not.
    x, weight = torch.randint(-3, 4, (*rows, 16)).to(dtype), torch.randint(-3, 4, (outputs, 16)).to(dtype)
    x[..., :2], weight[:, 0], weight[:, 1] = 512, 512, -512
    rewritten = check_rewrite(beside_a_write(F.linear), x, weight, tolerance=0)
    assert targets(rewritten).count("linear") == left


@pytest.fixture
def sorts_on_the_cpu(monkeypatch):
    monkeypatch.setattr(importlib.import_module("latentc.passes.fusion.sort_routes"), "DEVICES", ("cpu",))


@pytest.mark.models
@pytest.mark.parametrize(("family", "sorts"), [("deepseek_v2", 1), ("deepseek_v3", 3)])
@pytest.mark.quick("deepseek_v3")
@pytest.mark.once
def test_a_stock_step(family, sorts, sorts_on_the_cpu):
    model = families.build(family)
    rewritten = Rewritten(model)
    cache = compare_steps(model, rewritten, "static", [12, 13, 14], eager_until=12)
    names = targets(rewritten)
    assert (names.count("sort"), names.count("topk"), names.count("add_")) == (sorts, 0, 0)
    assert [int(counter) for counter in cache_tensors(cache) if not counter.ndim] == [14, 14]
    # The bounds, the cosines and the sines.
    assert names.count("inductor_force_stride_order") >= 3


def normed(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(gain.dtype)


def projected_norm(x, gain, a, b):
    rows = normed(x, gain)
    return F.linear(rows, a), F.linear(rows, b)


def rounded_late(x, gain, a, b):
    rows = (x * torch.rsqrt(x * x + 1)).to(a.dtype)
    return F.linear(rows, a), F.linear(rows, b)


def returned_norm(x, gain, a, b):
    rows = normed(x, gain)
    return F.linear(rows, a), F.linear(rows, b), rows


@pytest.mark.parametrize("kernels", ["reference", "interpret"])
@pytest.mark.parametrize(
    ("function", "tokens", "dtype", "is_fused"),
    [
        (projected_norm, 1, BF16, True),
        (projected_norm, 2, BF16, False),
        (projected_norm, 1, torch.float32, True),
        (rounded_late, 1, torch.float32, False),
        (returned_norm, 1, BF16, False),
    ],
)
def test_one_tokens_norm_moves_into_its_projection(function, tokens, dtype, is_fused, kernels):
    x, others = (
        torch.randn(1, tokens, 40).to(dtype),
        (torch.randn(shape).to(BF16) / 4 for shape in (40, (9, 40), (3, 40))),
    )
    rewritten = check_rewrite(beside_a_write(function), x, *others, tolerance=1e-2, options={"kernels": kernels})
    assert [bool(call.get("rows_formula")) for call in rewritten.calls(Project)] == [is_fused]
    assert ("rsqrt" in targets(rewritten)) != is_fused

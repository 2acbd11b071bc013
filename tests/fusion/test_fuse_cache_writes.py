"""The norm, RoPE and quantisation of new rows run in the cache write's own launch."""

import pytest
import torch
import torch.nn.functional as F

import latentc
from latentc.ir import KvUpdate, formats
from latentc.ir.op import EXECUTORS
from latentc.kernels.launchers import CrossCompiler
from latentc.kernels.targets import TARGETS
from latentc.lowering import run_with
from latentc.testing import Rewritten, check_rewrite
from tests import families
from tests.models.stepping import compare_steps
from tests.passes.programs import targets
from tests.runtime.helpers import model_of, needs_latent, run_step, tokens

LATENT, ROPE = 96, 16
INTERPRET = {"kernels": "interpret"}


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


def pairs_to_halves(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1)


def transposed_to_halves(x, cos, sin):
    return halves(x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2), cos, sin)


def stacked_pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def complex_pairs(x, cos, sin):
    turn = torch.view_as_complex(torch.stack([cos, sin], -1).float())
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turn).flatten(-2).type_as(x)


def step(norm=rms_norm, rotate=halves, cache_format=formats.PLAIN):
    def write(latent_cache, rope_cache, new, weight, cos, sin, slots):
        latent, rope = new.split([LATENT, ROPE], -1)
        rows = norm(latent, weight), rotate(rope, cos, sin)
        latentc.ops.kv_update(latent_cache, rope_cache, *rows, slots, cache_format)

    return write


def operands(dtype=torch.float32, batch=2, count=3, device="cpu"):
    angles = 3 * torch.randn(1, count, ROPE // 2)
    floats = torch.randn(2, 8, LATENT), torch.randn(2, 8, ROPE), torch.randn(batch, count, LATENT + ROPE)
    floats += torch.randn(LATENT), angles.cos(), angles.sin()
    slots = torch.tensor([[9, -1, 4], [15, 0, 1]])[:batch, :count]
    return [*(tensor.to(device, dtype) for tensor in floats), slots.to(device)]


def formulas(rewritten):
    return [(bool(call.get("latent_formula")), bool(call.get("rope_formula"))) for call in rewritten.calls(KvUpdate)]


@pytest.mark.parametrize("rotate", [halves, pairs_to_halves, transposed_to_halves, stacked_pairs, complex_pairs])
def test_every_rope_spelling_keeps_eagers_bits(rotate):
    rewritten = check_rewrite(step(rotate=rotate), *operands(torch.bfloat16), tolerance=0, options=INTERPRET)
    assert formulas(rewritten) == [(True, True)]
    assert not {"mul", "rsqrt", "mean", "cat"} & set(targets(rewritten))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, weight: F.rms_norm(x, (LATENT,), weight, 1e-5),
        lambda x, weight: F.layer_norm(x, (LATENT,), weight, weight.flip(0)),
        lambda x, weight: x / (x.square().sum(-1) / LATENT + 1e-5).sqrt()[..., None] * (weight + 1),
        lambda x, weight: x * x.mean(1, keepdim=True) + x.sum(0),
    ],
)
@pytest.mark.parametrize("kernels", ["reference", "interpret"])
def test_norms(norm, kernels):
    rewritten = check_rewrite(step(norm), *operands(), tolerance=1e-5, options={"kernels": kernels})
    assert formulas(rewritten)[0][1]


@pytest.mark.parametrize(("batch", "count"), [(1, 1), (1, 3), (2, 1)])
def test_single_rows_and_tokens(batch, count):
    rewritten = check_rewrite(step(), *operands(torch.float16, batch, count), tolerance=0, options=INTERPRET)
    assert formulas(rewritten) == [(True, True)]


def test_quantisation_follows_in_the_same_launch():
    pool = torch.zeros(2, 8, formats.latent_bytes(formats.FP8_ROW, LATENT) + 2 * ROPE, dtype=torch.uint8)

    def write(pool, *rest):
        step(cache_format=formats.FP8_ROW)(*formats.split_fp8_rows(pool, LATENT), *rest)

    rewritten = check_rewrite(write, pool, *operands(torch.bfloat16)[2:], tolerance=0, options=INTERPRET)
    assert formulas(rewritten) == [(True, True)]


def test_a_row_that_is_used_again_is_computed_once():
    def write(cache, new, weight, slots):
        rows = rms_norm(new[..., :LATENT], weight)
        latentc.ops.kv_update(cache, None, rows, None, slots)
        return rows

    cache, _, new, weight, _, _, slots = operands()
    assert formulas(check_rewrite(write, cache, new, weight, slots)) == [(False, False)]


def overwritten(cache, new, weight):
    rows = rms_norm(new, weight)
    new.mul_(3).add_(1)
    weight.neg_()
    return rows


@pytest.mark.parametrize(
    "compute",
    [
        overwritten,
        lambda cache, new, weight: new + cache[:, :3],
        lambda cache, new, weight: (new.double() * 1e30 * 1e30 / 1e30 / 1e30).float(),
        lambda cache, new, weight: new * torch.arange(LATENT),
        lambda cache, new, weight: torch.add(new, weight, alpha=2).div(0.3, rounding_mode="floor") * 2,
        lambda cache, new, weight: new.masked_fill(new > 1, -torch.inf),
    ],
)
def test_near_misses_stay_right(compute):
    def write(cache, new, weight, slots):
        latentc.ops.kv_update(cache, None, compute(cache, new, weight), None, slots)

    cache, _, new, weight, _, _, slots = operands()
    rewritten = check_rewrite(write, cache, new[..., :LATENT], weight, slots, tolerance=1e-6, options=INTERPRET)
    assert not rewritten.declined


@pytest.mark.models
@pytest.mark.parametrize(
    ("family", "fused"),
    [
        ("deepseek_v2", [(True, True)]),
        pytest.param("deepseek_v32", [(True, True), (True, False)], marks=needs_latent),
    ],
)
@pytest.mark.quick("deepseek_v2")
@pytest.mark.once
def test_stock_models(family, fused):
    model = families.build(family, num_hidden_layers=1)
    rewritten = Rewritten(model, options=INTERPRET)
    compare_steps(model, rewritten, "static", [12, 13, 14], eager_until=12)
    assert formulas(rewritten) == fused


@needs_latent
def test_paged_caches():
    model = model_of("deepseek_v32", num_hidden_layers=1)
    cache, rewritten = latentc.PagedCache(model, 64, 32, page_size=16), Rewritten(model)
    cache.add("a")
    histories = {}
    run_step(model, model, cache, histories, {"a": tokens(11, 0)})
    run_step(rewritten, model, cache, histories, {"a": tokens(1, 1)}, (2, 1))
    assert formulas(rewritten) == [(True, True), (True, False)]


def every_function(x, weight):
    return torch.where(weight.bool(), F.layer_norm(x, (LATENT,), weight), -x.half().bfloat16() / weight.abs().sqrt())


@pytest.mark.parametrize("arch", [80, 90])
def test_builds_for_a_card(arch, monkeypatch):
    compiler = CrossCompiler(TARGETS[arch])
    monkeypatch.setattr(EXECUTORS[KvUpdate], "execute", lambda op: run_with(op, compiler))
    rewritten = Rewritten(step(every_function, complex_pairs))
    rewritten(*operands(torch.bfloat16))
    formula = rewritten.calls(KvUpdate)[0]["latent_formula"]
    assert all(name in formula for name in ("where", "sum", "rsqrt", "(sqrt", "neg", "(float16"))
    assert len(compiler.binaries) == 1 and compiler.binaries[0].asm["cubin"]


@pytest.mark.gpu
def test_on_a_card():
    given = operands(torch.bfloat16, device="cuda")
    rewritten = check_rewrite(step(rotate=pairs_to_halves), *given, tolerance=2**-7)
    assert formulas(rewritten) == [(True, True)]
    assert [rewrite.runs_on for rewrite in rewritten.reports[-1].rewrites] == ["triton"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("out[0:4] = ", "cannot be read"),
        ("out[0:4] = exp(x[0:4])", "is not a number, a run of columns or a call"),
        ("out[0:2] = x[0:2]", "each of the row's 4 columns once"),
        ("out[0:4] = x[1:5]", "not among its row and operands"),
        ("out[0:4] = a0[0:4]", "not among its row and operands"),
        ("out[0:4] = add(x[0:4], x[0:2])", "add is given 2 and 4 columns"),
    ],
)
def test_a_bad_formula_is_named_and_writes_nothing(formula, message):
    cache = torch.zeros(1, 2, 4)
    with pytest.raises(ValueError, match=f"latent_formula.*{message}"):
        latentc.ops.kv_update(cache, None, torch.ones(1, 4), None, torch.tensor([0]), latent_formula=formula)
    assert not cache.any()

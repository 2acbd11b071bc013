"""Options, warnings, reports and dumps."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch

import latentc
from latentc.driver.backend import backend
from latentc.driver.options import Options
from latentc.ir import Op
from latentc.kernels import launchers
from latentc.passes import PIPELINE
from latentc.testing import check_rewrite
from tests.passes.programs import operands, sdpa, spelt_out
from tests.passes.test_cache_writes import arguments, index_copy, layer

UNRECOGNISED = spelt_out(lambda scores: scores * scores)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "auto"}, "unknown option 'kernel'; valid ones: dump_dir, strict, kernels, disable"),
        ({"kernels": "cuda"}, "valid ones: auto, triton, interpret, reference"),
        ({"disable": ["fusion"]}, "unknown pass 'fusion'; valid ones: .*match_attention"),
        ({"strict": "no"}, "strict is 'no'; it must be True, False or \"all\""),
        ({"dump_dir": 3}, "must be a path"),
        ({"passes": ["match_attention"]}, "must be a function"),
        ({"mode": "fast"}, "unknown mode 'fast'; valid ones: .*reduce-overhead"),
        ({"inductor": {"speed": 1}}, "unknown Inductor option 'speed'"),
    ],
)
def test_bad_options_list_the_good_ones(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(sdpa, backend="latentc", options=options)(*operands())


def test_triton_kernels_on_the_cpu_are_refused():
    with pytest.raises(Exception, match="the kernels need an NVIDIA GPU"):
        torch.compile(sdpa, backend="latentc", options={"kernels": "triton"})(*operands())


def test_modes_reach_inductor():
    assert Options.parse("reduce-overhead").inductor_settings() == {"triton.cudagraphs": True}
    both = Options.parse(options={"mode": "reduce-overhead", "inductor": {"max_autotune": True}})
    assert both.inductor_settings() == {"triton.cudagraphs": True, "max_autotune": True}


def test_references_are_kept_out_of_cuda_graphs(inductor_settings):
    torch.compile(sdpa, backend="latentc", mode="reduce-overhead")(*operands())
    assert inductor_settings == [{"triton.cudagraphs": False}]


def test_what_is_declined_warns_once_with_reason_and_line(inductor_settings):
    compiled = torch.compile(UNRECOGNISED, backend="latentc")
    with warnings.catch_warnings(record=True) as caught, latentc.record() as reports:
        warnings.simplefilter("always")
        for args in (operands(), operands(keys=5)):
            torch.testing.assert_close(compiled(*args), UNRECOGNISED(*args))
    (warning,) = (str(w.message) for w in caught if w.category is latentc.DeclinedWarning)
    assert len(reports) == 2
    assert reports[0].declined[0].reason in warning
    assert "programs.py:" in warning


def test_strict_raises_instead():
    with pytest.raises(Exception, match=r"DeclinedError.*programs.py.*not a product"):
        torch.compile(UNRECOGNISED, backend="latentc", options={"strict": True})(*operands())


def test_strict_about_all_raises_for_any_decline(inductor_settings):
    def decline_a_write(graph, context):
        context.declined.append(latentc.Declined("cache write", "it is a test", "here"))

    def compiled(strict):
        return torch.compile(sdpa, backend="latentc", options={"strict": strict, "passes": [decline_a_write]})

    with pytest.warns(latentc.DeclinedWarning, match="cache write"):
        compiled(True)(*operands())
    with pytest.raises(Exception, match=r"DeclinedError.*cache write"):
        compiled("all")(*operands())


def test_a_call_that_needs_gradients_gets_them_and_advice():
    args = operands()
    with torch.enable_grad(), pytest.warns(latentc.DeclinedWarning, match=r"needs gradients.*torch.no_grad\(\)"):
        args[3].requires_grad_()
        got, want = (
            torch.autograd.grad(f(*args).sum(), args[3]) for f in (torch.compile(sdpa, backend="latentc"), sdpa)
        )
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_no_grad_inside_the_compiled_function_is_enough():
    args = operands()
    with torch.enable_grad(), latentc.record() as reports:
        args[3].requires_grad_()
        got = torch.compile(torch.no_grad()(sdpa), backend="latentc", fullgraph=True)(*args)
        assert torch.is_grad_enabled() and not got.requires_grad
    torch.testing.assert_close(got, sdpa(*args), atol=1e-4, rtol=1e-4)
    assert reports[0].ops == {"mla_attention": 1}


def test_the_check_option_reaches_every_op():
    rewritten = check_rewrite(layer(index_copy), *arguments(), options={"check": True})
    assert [call["checked"] for call in rewritten.calls(Op)] == [True] * 3


def test_a_pass_that_crashes_leaves_the_graph_as_it_was(inductor_settings):
    def crash(graph, context):
        raise KeyError("surprise")

    compiled, args = torch.compile(sdpa, backend="latentc", options={"passes": [*PIPELINE, crash]}), operands()
    with latentc.record() as reports, pytest.warns(latentc.DeclinedWarning, match="KeyError: 'surprise'"):
        torch.testing.assert_close(compiled(*args), sdpa(*args), atol=0, rtol=0)
    assert not reports[0].ops


def test_no_kernel_source_is_generated_until_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(launchers, "generate", None)
    (rewrite,) = check_rewrite(sdpa, *operands()).reports[0].rewrites
    monkeypatch.undo()
    assert "@triton.jit" in rewrite.preview.kernels()[0].source


def test_the_caches_that_need_transformers_are_at_the_top_level():
    assert issubclass(latentc.ShardedCache, latentc.PagedCache)


def test_a_copy_of_the_backend_is_the_backend():
    assert copy.deepcopy(backend) is backend


def test_explain_can_be_called_any_number_of_times():
    for keys in range(2, torch._dynamo.config.recompile_limit + 4):
        assert latentc.explain(sdpa, *operands(keys=keys)).ops == {"mla_attention": 1}


def test_two_views_of_one_pool_are_written_in_place():
    def step(q, pool, weight, new, at):
        return layer(index_copy)(q, pool[0], pool[1, ..., :8], weight, new, at)

    q, _, _, weight, new, at = arguments()
    pool = torch.randn(2, 2, 4096, 32)
    expected = pool.clone()
    want, compiled = step(q, expected, weight, new, at), torch.compile(step, backend="latentc")
    torch.testing.assert_close((compiled(q, pool, weight, new, at), pool), (want, expected), atol=1e-4, rtol=1e-4)
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(q, pool, weight, new, at)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < pool[0].nbytes


def test_the_entry_point_needs_no_import_and_transformers_is_optional(tmp_path):
    script = "import sys, torch; torch.compile(abs, backend='latentc'); import latentc; "
    script += "assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

"""Under mode="reduce-overhead", a plain decode step is captured by latentc itself."""

import pytest
import torch

import latentc
from latentc.driver.options import Options
from latentc.driver.overlap import overlapped
from latentc.driver.plain_steps import plain_step
from latentc.driver.rewrite import rewrite
from latentc.ir import torch_internals as internals
from latentc.runtime import capture
from tests import families
from tests.models.stepping import new_cache
from tests.passes import programs
from tests.runtime.helpers import assert_logits, model_of, quiet


def plan_of(function, *args, dynamic=False, **kwargs):
    """How the call would be replayed, with its inputs' names in place of their places."""
    plans = []

    def backend(module, inputs):
        rewrite(module, Options.parse())
        step, names = plain_step(module.graph), [node.name for node in module.graph.find_nodes(op="placeholder")]
        plans.append(step and {kind: [names[p] for p in getattr(step, kind)] for kind in step._fields[1:]})
        return module.forward

    torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*args, **kwargs)
    return plans[-1]


def caches_of(model):
    return new_cache("static", model), latentc.PagedCache(model, 128, 48, page_size=8)


@quiet
@pytest.mark.parametrize(("family", "paged"), [("deepseek_v2", 0), ("deepseek_v32", 0), ("deepseek_v32", 1)])
@pytest.mark.quick("deepseek_v2")
def test_a_stock_decode_step_copies_only_its_tokens(family, paged):
    model = model_of(family)
    given = families.cache_argument(model, caches_of(model)[paged])
    model(families.prompt()[0], **given)
    plan = plan_of(model, input_ids=families.prompt(2, 1)[0], **given)
    assert ["input_ids" in name for name in plan["copied"]] == [True]
    assert ["handle" in name for name in plan["on_host"]] == [True] * paged
    assert ["length" in name or "padding" in name for name in plan["counters"]] == [True, True]
    assert plan["written"] and all("cache" in name or "past" in name for name in plan["written"])


def then(after):
    return lambda q, *rest: after(programs.sdpa(q, *rest), q)


@pytest.mark.parametrize(
    "after",
    [
        lambda out, q: (out.contiguous(), q.neg_().sum()),
        lambda out, q: (out.contiguous(), q[0]),
        lambda out, q: (dense := out.contiguous(), dense[0]),
        lambda out, q: out.contiguous().mT,
        lambda out, q: out.contiguous().index_put((out > 0,), q.sum()),
        lambda out, q: out.contiguous() + torch.ones(1, device="meta").new_zeros((), device="cpu").item(),
    ],
    ids=["writes an input", "returns an input", "returns aliases", "returns a stride", "waits", "reads a value"],
)
def test_other_steps_are_left_to_inductor(after):
    assert plan_of(then(after), *programs.operands()) is None


def test_symbolic_sizes_and_many_tokens_are_left_to_inductor():
    plain = then(lambda out, q: out.contiguous())
    assert len(plan_of(plain, *programs.operands())["copied"]) == 4
    assert plan_of(plain, *programs.operands(queries=200)) is None
    assert plan_of(plain, *programs.operands(queries=5), dynamic=True) is None


@pytest.mark.gpu
@pytest.mark.parametrize("paged", [0, 1])
def test_replays_follow_caches_weights_and_streams(paged):
    model = families.build("deepseek_v2", device="cuda")
    compiled = torch.compile(model, backend="latentc", mode="reduce-overhead")
    pairs = [(caches_of(model)[paged], caches_of(model)[0]) for _ in range(2)]
    for seed, pair in enumerate(pairs):
        for cache in pair:
            model(families.prompt(device="cuda", seed=seed)[0], **families.cache_argument(model, cache))
    results, weight = [], model.model.layers[0].self_attn.kv_b_proj.weight
    with latentc.record() as reports:
        for step in range(12):
            if step == 5:
                weight.mul_(0.5)
            if step == 7:
                weight.data = weight.flip(0)
            ids = families.prompt(2, 1, device="cuda", seed=step)[0]
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream() if step == 9 else None):
                calls = zip((compiled, model), pairs[step % 2], strict=True)
                results.append([call(ids, **families.cache_argument(model, cache)).logits for call, cache in calls])
    torch.cuda.synchronize()
    # Inductor's own graphs would have overwritten the earlier results.
    for got, want in results:
        assert_logits(got, want)
    assert len(reports) == 1 and [int(ours.get_seq_length()) for ours, _ in pairs] == [19, 19]


@pytest.mark.gpu
def test_a_cache_whose_counters_move_is_captured_twice_at_most(monkeypatch):
    model, captures, record = families.build("deepseek_v2", device="cuda"), [], capture.record
    monkeypatch.setattr(capture, "record", lambda *given: captures.append(1) or record(*given))
    compiled = torch.compile(model, backend="latentc", mode="reduce-overhead")
    caches, retired = [new_cache("static", model) for _ in range(2)], []
    for cache in caches:
        model(families.prompt(device="cuda")[0], **families.cache_argument(model, cache))
    for step in range(8):
        for layer in caches[0].layers:
            retired.append((layer.cumulative_length, int(layer.cumulative_length)))
            layer.cumulative_length = layer.cumulative_length.clone()
            torch._dynamo.mark_static_address(layer.cumulative_length)
        ids = families.prompt(2, 1, device="cuda", seed=step)[0]
        calls = zip((compiled, model), caches, strict=True)
        assert_logits(*(call(ids, **families.cache_argument(model, cache)).logits for call, cache in calls))
    assert len(captures) == 2 and int(caches[0].get_seq_length()) == int(caches[1].get_seq_length())
    assert all(int(counter) == length for counter, length in retired)


@pytest.mark.smoke
def test_inductors_kernels_wait_before_all_else_or_are_left_alone(monkeypatch):
    class Generated(BaseException):
        pass

    def stop(source):
        raise Generated(source)

    # Inductor writes Triton for a CPU too, though nothing here could build it.
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "")
    with internals.editing_inductor_kernels(stop), pytest.raises(Generated) as generated:
        torch.compile(lambda x: x.cumsum(-1).sum(-1), options={"cpu_backend": "triton"})(torch.randn(4, 64))
    (source,) = generated.value.args
    edited = overlapped(source)
    assert "'launch_pdl': True" in edited and edited.count("gdc_wait") == 1
    assert edited.rpartition("\ndef ")[2].splitlines()[2].strip() == "tl.extra.cuda.gdc_wait()"
    for other in (source.replace("launch_pdl", "overlap"), source.replace("@triton.jit", "@jit")):
        assert overlapped(other) == other
    assert overlapped(source.replace("'launch_pdl': False", "'launch_pdl': True")) == edited

"""The expansion's own schedule for sm_90, and the paths of the prefill that only some data take."""

import dataclasses

import pytest
import torch

from latentc.kernels.launchers import CrossCompiler
from latentc.kernels.targets import TARGETS
from latentc.lowering import cost, hopper_expansion, run_with
from tests.cases import Runner, assert_attends, attention_case
from tests.kernels.machine_code import disassemble, overwritten_operands
from tests.kernels.test_hopper import PREFILL, V3, kernels_for, on_hopper  # noqa: F401

EXPANDED_BY_HOPPER = {
    "one tile a block": dict(queries=100, lengths=(100, 0, 128, 3) * 6, heads=12),
    "pages of 16": dict(page_size=16, left_pad=150, one_buffer=True),
    "latent 256, no rope": dict(latent=256, rope=0, page_size=256),
}
EXPANDED_PORTABLY = {
    "8-bit": dict(fp8=True),
    "pages of 12": dict(page_size=12),
    "width 64": dict(projected=(64, 64)),
    "latent 384": dict(latent=384),
}


def case(**changes):
    return attention_case(**V3 | PREFILL | changes)


@pytest.mark.parametrize("name", EXPANDED_BY_HOPPER | EXPANDED_PORTABLY)
def test_which_expansion_is_picked(name):
    changes = (EXPANDED_BY_HOPPER | EXPANDED_PORTABLY)[name] | dict(lengths=(20,), queries=20)
    op, _ = case(**changes, oracle=False)
    expansion = ["hopper_expansion"] if name in EXPANDED_BY_HOPPER else ["expand_latent"] * 2
    assert kernels_for(op) == ["find_live_keys", *expansion, "hopper_causal_prefill"]


@pytest.mark.parametrize(("fp8", "form"), [(False, "expanded"), (True, "absorbed")])
def test_the_portable_expansion_pays_from_more_queries(fp8, form):
    op, _ = case(form="auto", queries=250, lengths=(20,), heads=1, fp8=fp8, oracle=False)
    assert cost.choose_form(dataclasses.replace(op, block_table=op.block_table.repeat(1, 500))) == form


@pytest.mark.smoke
def test_the_assembler_leaves_the_products_overlapped():
    compiler = CrossCompiler(TARGETS[90])
    run_with(case(oracle=False)[0], compiler)
    built = [binary for binary in compiler.binaries if binary.name.startswith("hopper_")]
    assert [binary.name for binary in built] == ["hopper_expansion", "hopper_causal_prefill"]
    for binary in built:
        sass = disassemble(binary)
        assert sass.count("WARPGROUP.DEPBAR") <= binary.asm["ptx"].count("wgmma.wait_group")
        assert not overwritten_operands(sass)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*EXPANDED_BY_HOPPER, "8-bit"])
def test_matches_the_oracle(on_hopper, name):  # noqa: F811
    assert_attends(on_hopper, *case(**(EXPANDED_BY_HOPPER | EXPANDED_PORTABLY)[name]))


@pytest.mark.gpu
def test_heads_in_uneven_groups(on_hopper, monkeypatch):  # noqa: F811
    monkeypatch.setattr(hopper_expansion, "_CACHED_HEADS", 9)
    monkeypatch.setattr(hopper_expansion, "_SHORTEST_STRETCH", 1)
    assert_attends(on_hopper, *case(heads=29))


@pytest.mark.gpu
def test_missing_pages_are_expanded_as_by_the_portable_kernel(on_hopper, monkeypatch):  # noqa: F811
    op, _ = case(oracle=False)
    op.block_table[1, 2:4] = torch.tensor([-7, 1 << 20])
    got = Runner("triton")(op, checks=False)
    monkeypatch.setattr(hopper_expansion, "suits", lambda *_: False)
    torch.testing.assert_close(got, Runner("triton")(op, checks=False), atol=2e-3, rtol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("trend", [(-300, -100), (-100, 100), (100, -100)], ids=str)
def test_scores_of_either_sign(on_hopper, trend):  # noqa: F811
    """Negative maxima are found by other instructions than positive ones."""
    op, _ = case(lengths=(1500,), oracle=False)
    op.q_rope[..., 0] = 8
    pages = op.block_table[0].long()
    op.rope_cache[pages, :, 0] = torch.linspace(*trend, 64 * len(pages)).view(-1, 64).bfloat16()
    doubled = {name: getattr(op, name).double() for name in ("q", "q_rope", "key_weight", "value_weight")}
    assert_attends(on_hopper, op, dataclasses.replace(op, **doubled).reference())

"""Layers with the structure of DeepSeek's own code lower whole, and equal eager from the prompt on."""

import copy
import functools
import inspect

import pytest
import torch
from torch import nn

import latentc
from latentc.testing import Rewritten
from tests.models import reference_layers
from tests.models.reference_layers import HIDDEN, V3, V4, V32
from tests.passes.programs import LATENT, NOPE, B, H, S, targets

PROMPT = 22
DENSE, SPARSE, INDEXED = ["mla_attention"], ["sparse_attention"], ["indexer_topk", "sparse_attention"]
LAYERS = {
    "V3": (V3, DENSE),
    "V3.2": (V32, INDEXED),
    "V4 indexed": (functools.partial(V4, 2, indexed=True), INDEXED),
    "V4 compressed": (functools.partial(V4, 8, indexed=False), SPARSE),
}


@torch.no_grad()
def compare_steps(layer, compile_layer, steps, batch=2):
    eager, compiled = copy.deepcopy(layer), compile_layer(layer)
    for start in (0, *range(PROMPT, PROMPT + steps)):
        x = torch.randn(batch, 1 if start else PROMPT, HIDDEN)
        torch.testing.assert_close(compiled(x, start), eager(x, start), atol=2e-5, rtol=2e-4)
    for ours, theirs in zip(layer.buffers(), eager.buffers(), strict=True):
        torch.testing.assert_close(ours, theirs)
    return compiled


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("steps", "batch"), [(1, 2), pytest.param(4, 1, marks=pytest.mark.slow)])
def test_they_lower(name, steps, batch):
    make, readers = LAYERS[name]
    compiled = compare_steps(make(), Rewritten, steps, batch)
    assert not compiled.declined
    assert all(
        sorted(op.op for op in report.rewrites if op.op != "kv_update") == readers for report in compiled.reports
    )
    assert compiled.reports[-1].ops["kv_update"]
    # No copy of the rows, of the 8-bit keys or of the scores is left.
    assert not {"index", "relu", "scatter", "exp"} & set(targets(compiled))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["V3.2", "V4 indexed"])
def test_on_the_kernels_and_under_inductor(name):
    make, readers = LAYERS[name]
    with latentc.record() as reports:
        compare_steps(make(), functools.partial(torch.compile, backend="latentc", options={"kernels": "interpret"}), 2)
    assert all(report.ops[reader] == 1 for report in reports for reader in readers)


def test_the_check_in_the_indexer_is_named_with_its_line():
    lines, first = inspect.getsourcelines(V32.picks)
    line = first + next(place for place, text in enumerate(lines) if "assert" in text)
    compiled = compare_steps(V32(checks=True), Rewritten, 1)
    cuts = [declined for declined in compiled.declined if declined.what == "attention"]
    assert cuts and all(f"graph break at {reference_layers.__file__}:{line} " in cut.reason for cut in cuts)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(LATENT, 2 * H * NOPE, bias=False)
        self.register_buffer("past", torch.randn(B, S, LATENT))

    def attend(self, q, mask=None):
        keys, values = self.up(self.past).unflatten(-1, (H, -1)).transpose(1, 2).chunk(2, -1)
        return nn.functional.scaled_dot_product_attention(q, keys, values, mask)

    def forward(self, q, new, position):
        self.past = torch.cat([self.past, new], 1)
        return self.attend(q)


class Allocated(Growing):
    def forward(self, q, new, position):
        self.past.index_copy_(1, position, new)
        return self.attend(q, torch.arange(S) <= position[:, None])


def four_steps(compiled):
    with torch.no_grad():
        for step in range(4):
            compiled(torch.randn(B, H, 1, NOPE), torch.randn(B, 1, LATENT), torch.tensor([step]))


@pytest.mark.parametrize(("kind", "graphs"), [(Growing, 4), (Allocated, 1)])
def test_a_cache_that_needs_a_graph_for_every_step_is_named(kind, graphs):
    four_steps(compiled := Rewritten(kind()))
    assert [report.ops["mla_attention"] for report in compiled.reports] == [1] * graphs
    notes = compiled.reports[-1].notes
    assert ["'past'" in note and "allocate the cache once" in note for note in notes] == [True] * (graphs > 1)


@pytest.mark.slow
def test_the_last_graph_that_dynamo_allows_warns_of_it():
    with torch._dynamo.config.patch(recompile_limit=4), pytest.warns(latentc.DeclinedWarning, match="'past'.*eagerly"):
        four_steps(torch.compile(Growing(), backend="latentc"))

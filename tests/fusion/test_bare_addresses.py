"""Slots and bounds reach an op as they are, wherever its kernel would treat them alike."""

import importlib

import pytest
import torch

import latentc
from latentc.ir import KvUpdate, MlaAttention
from latentc.ir.op import named_arguments
from latentc.ir.verifier import nodes_of
from latentc.passes.graph import op_name
from latentc.testing import Rewritten
from tests.optimize.pairs import DENSE, Pair, prompts

KEYS = 16


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(importlib.import_module("latentc.passes.fusion.bare_addresses"), "DEVICES", ("cpu",))


def is_bare(graph, kind, name):
    (node,) = nodes_of(graph, kind)
    node = named_arguments(node)[name]
    while op_name(node) in ("alias", "reshape"):
        node = node.args[0]
    return node.op == "placeholder"


def changed_in_place(given):
    ends = given.clamp_min(0)
    given.add_(1)
    return ends


BOUNDS = {
    "clamped": (lambda x: x.long().clamp_min(-1).clamp_max(KEYS).int(), True),
    "there and back": (lambda x: x.long() + 3 - 3, True),
    "cut short": (lambda x: x.clamp_max(KEYS - 1), False),
    "at least one": (lambda x: x.clamp_min(1), False),
    "shifted": (lambda x: x.long() + 1, False),
    "wrapped": (lambda x: x % (KEYS + 1), False),
    "overflowing": (lambda x: x * 4 // 4, False),
    "through floats": (lambda x: x.half().int(), False),
    "in another order": (lambda x: x.flip(0).clamp_min(0), False),
    "changed in place": (changed_in_place, False),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_bounds(name):
    def attend(q, cache, ends):
        return latentc.ops.mla_attention(q, None, cache, None, 0.3, key_end=BOUNDS[name][0](ends))[0]

    q, cache, ends = torch.randn(2, 1, 2, 8), torch.randn(2, KEYS, 8), torch.tensor([[0], [KEYS - 1]]).int()
    rewritten = Rewritten(attend)
    assert torch.equal(rewritten(q, cache, ends.clone()), attend(q, cache, ends.clone()))
    assert is_bare(rewritten.graphs[0], MlaAttention, "key_end") == BOUNDS[name][1]


SLOTS = {
    "by page and offset": (lambda x: torch.where(x >= 0, x.clamp_min(0) // 4 * 4 + x.clamp_min(0) % 4, -1), True),
    "to other pages": (lambda x: torch.where(x >= 0, x.clamp_min(0) // 4 * 2 + x.clamp_min(0) % 4, -1), False),
    "none skipped": (lambda x: x.clamp_min(0), False),
    "more skipped": (lambda x: torch.where(x >= 1, x, -1), False),
}


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("name", SLOTS)
def test_slots(name, checked):
    def write(cache, rows, slots):
        latentc.ops.kv_update(cache, None, rows, None, SLOTS[name][0](slots), checked=checked)
        return cache.clone()

    rows, slots, rewritten = torch.randn(3, 8), torch.tensor([9, -1, 2]), Rewritten(write)
    assert torch.equal(rewritten(torch.zeros(4, 4, 8), rows, slots), write(torch.zeros(4, 4, 8), rows, slots))
    assert is_bare(rewritten.graphs[0], KvUpdate, "slot_mapping") == (SLOTS[name][1] and not checked)


@pytest.mark.models
@pytest.mark.once
def test_an_optimised_layer_derives_no_address(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        "latentc.ir.torch_internals.compile_with_inductor", lambda module, *_: graphs.append(module.graph) or module
    )
    Pair.of(DENSE, first_k_dense_replace=9).generate(prompts(5, 3), max_new_tokens=2)
    assert [is_bare(graph, KvUpdate, "slot_mapping") for graph in graphs] == [True, True]
    assert [is_bare(graph, MlaAttention, "key_end") for graph in graphs] == [True, True]

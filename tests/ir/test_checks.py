"""Bad arguments get an error that names them, and the verifier refuses bad graphs."""

import dataclasses

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from latentc.ir import KvUpdate
from latentc.ir.attention import merge_partials
from latentc.ir.printer import format_graph
from latentc.ir.verifier import VerificationError, verify
from tests.cases import attention_case, indexer_case

ops = torch.ops.latentc


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda op: {"q": op.q[0]}, r"q has shape \[1, 4, 32\]"),
        (lambda op: {"latent_cache": op.latent_cache[..., :8]}, "latent_cache has shape"),
        (lambda op: {"rope_cache": None}, "q_rope and rope_cache must be given together"),
        (lambda op: {"key_end": op.key_end.float()}, "key_end has dtype torch.float32"),
        (lambda op: {"key_end": op.key_end.to("meta")}, "key_end is on meta"),
        (lambda op: {"key_end": op.key_end + 1000}, "key_end holds 1150, but a sequence has room for 160 keys"),
        (lambda op: {"block_table": op.block_table + 1000}, "block_table holds 10"),
        (lambda op: {"block_table": None}, "one page for each of the 3 sequences"),
        (lambda op: {"cache_format": "fp4"}, "valid values: plain, fp8_row"),
        (lambda op: {"form": "expanded"}, "needs key_weight"),
        (lambda op: {"kernels": "cuda"}, "valid values: auto, triton"),
    ],
)
def test_attention_names_the_bad_argument(change, message):
    op, _ = attention_case(oracle=False)
    with pytest.raises(ValueError, match=message):
        op.overload(**vars(op) | change(op))


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([0, 32], "slot_mapping holds 32, outside the valid range -1 to 31"),
        ([0, -2], "holds -2"),
        ([3, 3], "slot 3 more than once"),
        ([1], "latent has shape"),
    ],
)
def test_a_bad_write_changes_nothing(slots, message):
    cache = torch.zeros(2, 16, 8)
    with pytest.raises(ValueError, match=message):
        ops.kv_update(cache, None, torch.ones(2, 8), None, torch.tensor(slots))
    assert not cache.any()


def write_case():
    caches, rows = ([torch.zeros(*lead, width) for width in (8, 4)] for lead in ((2, 16), (3,)))
    return KvUpdate(
        latent_cache=caches[0], rope_cache=caches[1], latent=rows[0] + 1, rope=rows[1] + 1, slot_mapping=torch.arange(3)
    )


@pytest.mark.parametrize(
    "case",
    [
        write_case,
        lambda: attention_case(projected=(16, 24))[0],
        lambda: attention_case(selected=9)[0],
        lambda: indexer_case()[0],
    ],
)
def test_schemas_and_shape_rules_agree_with_the_references(case):
    op = case()
    op = dataclasses.replace(op, **{name: tensor.nan_to_num() for name, tensor in op.tensors().items()})
    torch.library.opcheck(op.overload, (), vars(op), test_utils=("test_schema", "test_faketensor"))


def test_merging_empty_partial_results():
    nothing = torch.zeros(1, 1), torch.tensor([-torch.inf])
    merged = merge_partials(*nothing, *nothing)
    assert [t.item() for t in merged] == [0, -torch.inf]
    assert [t.item() for t in merge_partials(*merged, torch.full((1, 1), 2.0), torch.zeros(1))] == [2, 0]


def traced(shared):
    def step(q, latent, keys, slots, table):
        ops.kv_update(latent, None, q[:, :, 0], None, slots)
        ops.kv_update(keys, None, q[:, :, 1], None, slots if shared == "slots" else slots + 0)
        _, indices = ops.indexer_topk(q, q[..., 0], keys, 4, block_table=table if shared == "table" else table + 0)
        end = slots if shared == "with a reader" else None
        return ops.sparse_attention(q, None, latent, None, 1.0, indices, key_end=end, block_table=table)

    args = (
        torch.ones(2, 1, 2, 8),
        torch.ones(4, 16, 8),
        torch.ones(4, 16, 8),
        torch.ones(2, 1).long(),
        torch.ones(2, 2).int(),
    )
    return make_fx(step, tracing_mode="fake")(*args).graph


def test_a_good_graph_verifies_and_prints_its_argument_names():
    verify(traced(None))
    assert "latentc.kv_update(latent_cache=latent_1, latent=select, slot_mapping=slots_1)" in format_graph(traced(None))


@pytest.mark.parametrize(
    ("shared", "message"),
    [
        ("slots", "share one slot_mapping"),
        ("table", "share one block_table"),
        ("with a reader", "is given a slot mapping"),
    ],
)
def test_addresses_are_never_borrowed(shared, message):
    with pytest.raises(VerificationError, match=message):
        verify(traced(shared))


def test_the_verifier_checks_shapes():
    graph = traced(None)
    (attention,) = graph.find_nodes(op="call_function", target=ops.sparse_attention.default)
    attention.update_arg(0, attention.args[2])
    with pytest.raises(VerificationError, match="q has shape"):
        verify(graph)

"""Speculative decoding: verification, draft steps, shared caches and the continuous-batching example."""

import copy
import itertools
import random

import pytest
import torch

import latentc
from examples import continuous_batching as example
from latentc.ir import SparseAttention
from latentc.runtime import (
    AttentionBuilder,
    Batch,
    Builder,
    IndexerBuilder,
    Replay,
    build_metadata,
    count_kept,
    draft_batches,
    indexer_owner,
    last_kept,
)  # fmt: skip
from tests.runtime.helpers import (
    assert_same_bytes,
    model_of,
    needs_latent,
    padded,
    quiet,
    snapshot,
    solo_logits,
    without_inductor,
)  # fmt: skip

pytestmark = quiet
tensor = torch.tensor
TABLE = tensor([[4, 1], [2, 3], [0, 0]])


class Counting(Builder):
    """Runs attention without being an `AttentionBuilder`."""

    advances = 0

    def advance(self, batch, max_length):
        self.advances += 1
        return AttentionBuilder.advance(self, batch, max_length)


class OnlyACache(AttentionBuilder):
    advance = None


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_state_advances_once_whatever_the_groups_types_and_order(order):
    groups = [("indexer", IndexerBuilder(4)), ("other", OnlyACache(2)), ("main", Counting(8))]
    builders = dict(groups[place] for place in order)
    verified = Batch.ragged(tensor([4, 4, 0]), tensor([9, 16, 0]), TABLE, 8, tokens=8)
    steps = [build_metadata(builders, batch) for batch in draft_batches(builders, verified, tensor([2, 3, 1]), 3)]
    assert builders["main"].advances == 3
    for name in builders:
        # The second request runs out of room after one draft, and the third row is padding.
        assert [step.reads[name].positions[:, 0].tolist() for step in steps] == [[7, 15, 0], [8, 0, 0], [9, 0, 0]]
        assert [step.reads[name].seq_lens.tolist() for step in steps] == [[8, 16, 0], [9, 1, 0], [10, 1, 0]]
        assert [step.slots[name][:, 0].tolist() for step in steps] == [[39, 31, -1], [8, -1, -1], [9, -1, -1]]


def test_drafting_needs_one_attention_group_and_valid_counts():
    batch = Batch.padded(tensor([2]), tensor([2]), TABLE[:1], 8, 2)
    for builders in ({"a": IndexerBuilder(8)}, {"a": AttentionBuilder(8), "b": AttentionBuilder(8)}):
        with pytest.raises(ValueError, match="exactly one group that runs attention"):
            draft_batches(builders, batch, tensor([1]), 1)
    for kept in ([0], [3], [1, 1], [1.0]):
        with pytest.raises(ValueError, match="kept"):
            draft_batches({"a": AttentionBuilder(8)}, batch, tensor(kept), 1)


def test_verification_stops_at_the_first_wrong_draft():
    batch = Batch.padded(tensor([4, 4, 2, 0]), tensor([4, 4, 2, 0]), TABLE[[0, 1, 0, 2]], 8, 4)
    given = tensor([[1, 2, 3, 4]] * 4)
    predicted = tensor([[2, 3, 4, 9], [2, 9, 4, 9], [2, 3, 4, 9], [2, 3, 4, 9]])
    assert count_kept(given, predicted, batch).tolist() == [4, 2, 2, 0]
    assert count_kept(given, predicted, batch, is_draft=given == 4).tolist() == [4, 4, 2, 0]


def test_later_steps_reuse_the_last_kept_rows_selection_and_read_no_rejected_slot(runner):
    builders = {"attention": AttentionBuilder(8)}
    verified, kept = Batch.ragged(tensor([4, 4]), tensor([9, 7]), TABLE[:2], 8, tokens=8), tensor([1, 3])
    assert last_kept(torch.arange(8)[None], verified, kept).flatten().tolist() == [0, 6]
    cache = torch.zeros(5, 8, 32)
    cache[TABLE[:2]] = torch.arange(16.0).view(2, 8, 1)
    cache.view(-1, 32)[builders["attention"].slots(verified)[[1, 2, 3, 7]]] = torch.nan
    # Each query selected itself and the key before it.
    selection = verified.positions[None, :, None] - tensor([1, 0])
    (draft,) = draft_batches(builders, verified, kept, 1)
    out, _ = runner(
        SparseAttention(
            q=torch.zeros(2, 1, 4, 32), q_rope=None, latent_cache=cache, rope_cache=None, scale=1.0,
            indices=last_kept(selection, verified, kept), **builders["attention"].build(draft).addressing(),
        )
    )  # fmt: skip
    assert out[:, 0, 0, 0].tolist() == [4.5, 4.5]


def test_a_sharing_layer_looks_up_its_targets_indexer_then_its_own():
    assert indexer_owner("draft", {"draft": "target"}, {"draft", "target"}) == "target"
    assert indexer_owner("draft", {"draft": "target"}, {"draft"}) == "draft"
    with pytest.raises(LookupError, match="neither has layer target"):
        indexer_owner("draft", {"draft": "target"}, {"other"})


@pytest.mark.models
@needs_latent
def test_sharing_layers_read_their_targets_cache_and_write_only_their_own():
    # Layer 0 has an indexer, and layer 1 has none.
    cache = latentc.PagedCache(model_of("glm_moe_dsa"), 32, page_size=4, draft_layers=2, shares={2: 0, 3: 1})
    assert [list(group.pools) for group in cache.groups.values()] == [[0, 1], [0, 3]]
    cache.add("a")
    step = cache.prepare({"a": 3})
    latent, rope, key = torch.randn(1, 1, 3, 64), torch.randn(1, 1, 3, 16), torch.randn(1, 3, 32)
    stored = *step.update(latent, rope, 0), step.update_indexer(key, 0)
    before = snapshot(cache)
    assert_same_bytes((*step.update(-latent, -rope, 2), step.update_indexer(-key, 2)), stored)
    assert_same_bytes(cache.buffers(), before)
    assert torch.equal(step.update_indexer(-key, 3)[:, :3], -key)
    with pytest.raises(LookupError, match="layer 1 has no indexer metadata"):
        step.update_indexer(key, 1)
    with pytest.raises(ValueError, match="need lookahead=1"):
        step.drafts(tensor([1]), 1)


def solo_drafts(speculator, history):
    """The drafts that follow `history` and the model's next token, computed from scratch without any cache."""
    model, block = speculator.model, speculator.mtp.mtp_block
    hidden = model.model(tensor([history]), use_cache=False).last_hidden_state
    following = tensor([[*history[1:], int(model.lm_head(hidden)[0, -1].argmax())]])
    indexer, drafts, first = block.self_attn.indexer, [], None
    for _ in range(speculator.drafts):
        positions = torch.arange(hidden.shape[1])[None]
        mask = torch.arange(hidden.shape[1] + 1)[None]
        arguments = model.model.rotary_emb(hidden, positions), mask, positions, None
        if first is not None and speculator.reuse_selection:
            indexer.selection = torch.cat([first, first[:, -1:].expand(-1, len(drafts), -1)], 1)
        state = speculator.mtp(model.model.embed_tokens(following), hidden, *arguments)[:, -1:]
        first, indexer.selection = indexer.selection if first is None else first, None
        drafts.append(int(model.lm_head(state).argmax()))
        hidden, following = torch.cat([hidden, state], 1), torch.cat([following, tensor([drafts[-1:]])], 1)
    return int(following[0, len(history) - 1]), drafts


@pytest.mark.models
@needs_latent
@pytest.mark.parametrize(("drafts", "reuse"), [(1, False), (3, False), (5, True)])
def test_random_joins_leaves_forks_and_rollbacks_with_drafts(drafts, reuse):
    """Each step's tokens and drafts equal those of the request alone. Some drafts are replaced by right ones."""
    speculator, draw = example.build(drafts, "cpu")[0], random.Random(drafts)
    speculator.reuse_selection = reuse
    cache = latentc.PagedCache(speculator.model, 512, 96, page_size=4, indexer_page_size=8, draft_layers=1)
    one_token = tensor(0), tensor(False), tensor(-1)
    replay = Replay(cache, speculator, [(4, 1 + drafts)], inputs=one_token, lookahead=drafts - 1, backend=None)
    requests, kept_counts = {}, set()
    for turn in range(36):
        action = draw.choice(["join", "leave", "fork", "rollback", *["step"] * 5]) if requests else "join"
        name = draw.choice(list(requests) or [None])
        if action in ("join", "fork") and len(requests) == 4:
            action = "leave"
        if action == "join":
            requests[turn] = example.Request([draw.randrange(8) for _ in range(draw.randint(1, 24))], 99)
            cache.add(turn)
        elif action == "leave":
            cache.remove(name)
            del requests[name]
        elif action == "fork":
            cache.fork(name, turn)
            requests[turn] = copy.deepcopy(requests[name])
        elif action == "rollback":
            length = draw.randint(cache.lengths[name] // 2, cache.lengths[name])
            cache.rollback(name, cache.lengths[name] - length)
            known = (requests[name].prompt + requests[name].output)[: length + 1]
            requests[name] = example.Request([*known, draw.randrange(8)], 99)
        else:
            before = cache.lengths
            rows = {name: request.next_inputs(before[name]) for name, request in requests.items()}
            columns = [padded([[token[i] for token in row] for row in rows.values()]) for i in range(3)]
            results = replay({name: len(row) for name, row in rows.items()}, columns[0], columns[1] > 0, columns[2])
            for (name, row), kept, token, drafted in zip(rows.items(), *(r.tolist() for r in results), strict=True):
                cache.rollback(name, len(row) - kept)
                request = requests[name]
                if row[kept - 1][2] >= 0:
                    continue
                request.output += [draft for draft, is_draft, _ in row[:kept] if is_draft]
                assert (token, drafted) == solo_drafts(speculator, request.prompt + request.output)
                request.output.append(token)
                history = request.prompt + request.output
                greedy = solo_logits(speculator.model, history[:-1]).argmax(-1).tolist()
                assert request.output == greedy[len(request.prompt) - 1 :]
                request.drafts = drafted
                if (helped := draw.choice([0, 0, 0, 1, drafts])) and len(history) < 50:
                    request.drafts[:helped] = example.solo(speculator.model, example.Request(history, helped))
                kept_counts.add(kept if row[-1][1] else None)
    assert {1, 1 + drafts} <= kept_counts


@pytest.mark.models
@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", None), ("cpu", without_inductor), pytest.param("cuda", "latentc", marks=pytest.mark.gpu)],
    ids=["eager", "passes", "captured"],
)
@pytest.mark.once
@pytest.mark.quick("eager")
def test_the_example_serves_each_request_its_solo_tokens(device, backend, monkeypatch):
    if backend is not None:
        # Prefill then has the shape of verification, which saves a compilation.
        monkeypatch.setattr(example, "PREFILL_CHUNK", 3)
    speculator, requests = example.build(2, device)
    with latentc.record() as reports:
        preempted = example.serve(speculator, requests, max_tokens=128, backend=backend)
    assert [request.output for request in requests] == [example.solo(speculator.model, r) for r in requests]
    assert preempted and any(request.accepted for request in requests)
    # The second draft step runs no indexer.
    ops = {"kv_update": 7, "indexer_topk": 3, "sparse_attention": 4}
    assert [(report.ops, report.declined) for report in reports] == [(ops, [])] * (backend is not None)

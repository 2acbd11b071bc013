"""No request reaches another, and no failed call leaves a trace."""

import copy
import pickle

import pytest
import torch

import latentc
from latentc.runtime import PoolFullError, Replay
from latentc.testing import Rewritten
from tests.families import cache_argument
from tests.runtime.helpers import (
    assert_logits,
    assert_same_bytes,
    needs_latent,
    padded,
    quiet,
    replay_step,
    run_step,
    snapshot,
    solo_logits,
    without_inductor,
)  # fmt: skip
from tests.runtime.tiny import POISON, UNKNOWN, Interruption, failing_in, tiny_model

pytestmark = [pytest.mark.models, quiet]
PROMPT = [5, 9, 2, 7, 11, 3, 8, 6, 4]


def serving(sparse=False, max_tokens=64, **requests):
    """A model, and a cache that holds these requests' tokens."""
    model, histories = tiny_model(sparse), {}
    cache = latentc.PagedCache(model, max_tokens, 24, page_size=4)
    for name, tokens in requests.items():
        cache.add(name)
        run_step(model, model, cache, histories, {name: tokens})
    return model, cache, histories


def forward(model, cache, rows, new):
    """Runs the last `new` tokens of `rows`, in which 0 is padding."""
    ids = torch.tensor(rows)
    mask = (ids > 0).long()
    positions = (mask.cumsum(1) - 1).clamp_min(0)[:, -new:]
    return model(ids[:, -new:], attention_mask=mask, position_ids=positions, **cache_argument(model, cache)).logits


def replay_of(model, cache, shapes=((2, 4),)):
    return Replay(cache, lambda step, ids: model(ids, **step.inputs()).logits, shapes, backend=None)


@pytest.mark.parametrize("between", ["nothing", "no rows", "other rows", "rollback", "deep copy"])
def test_forks_of_a_padded_prompt_keep_their_own_indexer_keys(between):
    model, cache, _ = serving(sparse=True)
    rows = [[0] * 4 + PROMPT] * 2
    forward(model, cache, rows[:1], 13)
    (first,) = cache.rows
    if between == "deep copy":
        cache = copy.deepcopy(cache)
    elif between == "rollback":
        cache.rollback(first, 0)
    elif between != "nothing":
        cache.select([])
    if between == "other rows":
        forward(model, cache, [[1, 2]], 2)
    cache.fork(first, "second")
    cache.select([first, "second"])
    for turn in range(4):
        rows = [[*row, token + turn] for row, token in zip(rows, (20, 40), strict=True)]
        for got, row in zip(forward(model, cache, rows, 1), rows, strict=True):
            assert_logits(got, solo_logits(model, row[4:])[-1:])


@needs_latent
def test_a_sparse_models_padded_row_goes_on_as_a_row_or_without_its_padding():
    model, cache, _ = serving(sparse=True)
    rows = [[0, 0, *PROMPT[:3]], PROMPT[:5], [*PROMPT[:3], 0, 0]]
    forward(model, cache, rows, 5)
    left, whole, right = cache.rows
    for request in (left, right):
        with pytest.raises(ValueError, match=r"holds padding; select\(\) it"):
            cache.prepare({request: 1})
    cache.rollback(right, 2)
    run_step(model, model, cache, {whole: PROMPT[:5], right: PROMPT[:3]}, {whole: [1], right: [1]})
    cache.select([left])
    assert_logits(forward(model, cache, [[*rows[0], 1]], 1)[0], solo_logits(model, [*PROMPT[:3], 1])[-1:])


@pytest.mark.parametrize(
    ("sparse", "backend"),
    [(False, "declined"), *(pytest.param(sparse, "eager", marks=pytest.mark.slow) for sparse in (False, True))],
)
@pytest.mark.once
def test_a_removed_requests_nan_does_not_reach_attention_that_is_not_lowered(sparse, backend):
    model, cache, histories = serving(sparse)
    cache.add("bad")
    model(torch.full((1, 8), POISON), **cache.prepare({"bad": 8}).inputs())
    cache.remove("bad")
    cache.add("good")
    if backend == "declined":
        compiled = Rewritten(model, options={"disable": ["match_attention"]})
    else:
        compiled = torch.compile(model, backend=backend)
    run_step(compiled, model, cache, histories, {"good": PROMPT[:2]})


def test_a_replays_padding_keeps_nothing_of_earlier_calls():
    model, cache, histories = serving(a=PROMPT)
    replay = replay_of(model, cache)
    cache.add("bad")
    replay({"bad": 4, "a": 1}, padded([[POISON] * 4, [1]]))
    cache.remove("bad")
    cache.rollback("a", 1)
    assert replay({"a": 1}, padded([[1]])).isfinite().all()
    cache.rollback("a", 1)
    with pytest.raises(IndexError):
        replay({"a": 2}, padded([[1, UNKNOWN]]))
    replay_step(replay, model, histories, {"a": [1]})


CHANGES = {
    "remove": lambda cache: cache.remove("a"),
    "remove and add again": lambda cache: (cache.remove("a"), cache.add("a")),
    "reset": lambda cache: cache.reset(),
    "rollback": lambda cache: cache.rollback("a", 1),
    "fork": lambda cache: cache.fork("a", "b"),
    "fork within its first page": lambda cache: cache.fork("a", "b", 5),
    "crop": lambda cache: (cache.select(["a"]), cache.crop(-1)),
    "reorder": lambda cache: (cache.select(["a"]), cache.reorder_cache(torch.tensor([0]))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_stale_step_and_its_drafts_are_refused(change):
    model, cache, _ = serving(a=PROMPT[:6])
    step = cache.prepare({"a": 3}, lookahead=1)
    CHANGES[change](cache)
    before = snapshot(cache)
    for stale in (step, *step.drafts(torch.tensor([1]), 1)):
        with pytest.raises(ValueError, match="this step is stale"):
            model(torch.ones_like(stale.position_ids), **stale.inputs())
    assert_same_bytes(cache.buffers(), before)


def test_a_step_outlasts_changes_that_leave_its_pages_alone():
    model, cache, _ = serving(a=PROMPT[:5], b=PROMPT)
    steps = [cache.prepare({"a": count}) for count in (2, 2, 1)]
    cache.rollback("a", 1)
    cache.fork("a", "c", 4)
    cache.remove("b")
    for duplicate in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        duplicate.reset()
    logits = [model(padded([PROMPT[at : at + 2]]), **steps[n].inputs()).logits[0] for n, at in enumerate((5, 7))]
    assert_logits(torch.cat(logits), solo_logits(model, PROMPT)[5:])


def test_a_compiled_function_refuses_a_stale_step_and_stays_whole():
    model, cache, histories = serving(a=PROMPT[:4], b=PROMPT[:4])

    def store(description, latent, rope):
        return cache.step_of(description, 1).update(latent, rope, 0)[0]

    compiled, rows = Rewritten(store), (torch.randn(1, 1, 1, 16), torch.randn(1, 1, 1, 4))
    stale = cache.reserve({"a": 1}, 0, (1, 1))
    cache.remove("a")
    run_step(model, model, cache, histories, {"b": PROMPT[4:]})
    before = snapshot(cache)
    with pytest.raises(ValueError, match="this step is stale"):
        compiled(stale, *rows)
    assert_same_bytes(cache.buffers(), before)
    assert torch.equal(compiled(cache.reserve({"b": 1}, 0, (1, 1)), *rows)[0, 0, 9], rows[0].flatten())
    assert len(compiled.graphs) == 2


@pytest.mark.parametrize("backend", [None, without_inductor], ids=["eager", "compiled"])
def test_a_step_that_escapes_a_replay_goes_stale_too(backend):
    model, cache, _ = serving(a=PROMPT)
    escaped = []
    Replay(cache, lambda step, ids: escaped.append(step) or ids + 1, [(1, 1)], backend=backend)({"a": 1}, padded([[1]]))
    cache.remove("a")
    with pytest.raises(ValueError, match="this step is stale"):
        model(padded([[1]]), **escaped[-1].inputs())


def test_a_step_that_fails_at_any_point_is_taken_back(monkeypatch):
    model, cache, histories = serving(a=PROMPT)
    cache.fork("a", "b")
    histories["b"] = PROMPT

    def exhausted(*_):
        raise torch.OutOfMemoryError

    for owner, name in [(cache.groups["attention"], "copy_blocks"), (cache._pool, "upload"), (cache, "step_of")]:
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(owner, name, exhausted)
            cache.prepare({"b": 5})
        assert cache.lengths == {"a": 9, "b": 9}
    cache.select(["a"])
    with pytest.raises(TypeError):
        cache.prepare({"a": 2}, shape=(1, 4 / 2))
    with pytest.raises(TypeError):
        Replay(cache, lambda step, ids: None, [], backend=None)({"a": 1}, padded([[1]]))
    assert (cache.lengths, cache.rows) == ({"a": 9, "b": 9}, ["a"])
    run_step(model, model, cache, histories, {"a": [1], "b": [2]})


@pytest.mark.parametrize("remedy", ["run again", "rollback"])
def test_tokens_that_a_failed_forward_did_not_store_are_never_read(remedy):
    model, cache, histories = serving(sparse=True, a=PROMPT[:5])
    step, ids = cache.prepare({"a": 4}), padded([PROMPT[5:]])
    with failing_in(model.model.layers[1]):
        model(ids, **step.inputs())
    for call in (lambda: cache.prepare({"a": 1}), lambda: cache.fork("a", "b"), lambda: cache.select(["a"])):
        with pytest.raises(ValueError, match="did not store the last 4 tokens of request 'a'"):
            call()
    if remedy == "rollback":
        cache.rollback("a", 4)
    else:
        model(ids, **step.inputs())
        histories["a"] = PROMPT
    run_step(model, model, cache, histories, {"a": [1]})


def test_atomic_takes_back_whatever_its_block_added():
    model, cache, _ = serving(sparse=True, a=PROMPT[:5])
    for place in (model.model.layers[1], model.lm_head):
        with failing_in(place), cache.atomic():
            model(padded([PROMPT]), **cache.prepare({"a": 9}).inputs())
        with failing_in(place), cache.atomic():
            forward(model, cache, [PROMPT], 9)
        assert (cache.lengths, cache.rows, cache.free_tokens) == ({"a": 5}, [], 56)
    cache.select(["a"])
    with failing_in(model.lm_head), cache.atomic():
        forward(model, cache, [[*PROMPT[:5], 0, 0, 1]], 3)
    assert_logits(forward(model, cache, [PROMPT[:6]], 1)[0], solo_logits(model, PROMPT[:6])[-1:])
    run_step(model, model, cache, {"a": PROMPT[:6]}, {"a": [1]})


@torch.library.custom_op("latentc_tests::reject_nan", mutates_args=())
def reject_nan(hidden: torch.Tensor) -> torch.Tensor:
    if hidden.isnan().any():
        raise Interruption
    return hidden.clone()


reject_nan.register_fake(torch.empty_like)


@pytest.mark.slow
@pytest.mark.parametrize("new", [1, 3])
def test_inductor_counts_a_forwards_tokens_only_once_every_layer_has_them(new):
    model, cache, _ = serving(sparse=True)
    compiled, given = torch.compile(model, backend="latentc", fullgraph=True), cache_argument(model, cache)
    model(padded([PROMPT[:3]]), **given)
    with model.model.layers[1].register_forward_pre_hook(lambda _, args: (reject_nan(args[0]), *args[1:])):
        with pytest.raises(Interruption):
            compiled(padded([[POISON] * new]), **given)
        assert cache.get_seq_length() == 3
        logits = [compiled(padded([PROMPT[at : at + new]]), **given).logits[0] for at in range(3, 9, new)]
    assert_logits(torch.cat(logits), solo_logits(model, PROMPT)[3:])


def test_a_failed_forward_keeps_no_room_from_other_requests():
    model, cache, histories = serving(max_tokens=12)
    with pytest.raises(PoolFullError):
        forward(model, cache, [PROMPT] * 2, 9)
    assert not cache.lengths
    with failing_in(model.model.layers[1]):
        forward(model, cache, [PROMPT], 9)
    cache.add("a")
    run_step(model, model, cache, histories, {"a": PROMPT})


def test_new_rows_take_no_name_that_is_in_use():
    model, cache, _ = serving()
    cache.add(("row", 1))
    forward(model, cache, [PROMPT] * 2, 9)
    assert cache.lengths == {("row", 1): 0} | dict.fromkeys(cache.rows, 9) and len(cache.rows) == 2

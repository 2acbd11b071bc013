"""A state machine that holds `PagedCache` to solo runs without a cache, whatever calls came before.

For a long run, which also compiles some steps and prints its count of operations:

    python -m tests.runtime.test_cache_machine 20000 [first seed]
"""

import contextlib
import functools
import itertools
import sys
import traceback
import warnings
from collections import Counter

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import latentc
from latentc.runtime import PoolFullError, Replay
from tests import families
from tests.runtime.helpers import assert_logits, padded, solo_logits, without_inductor
from tests.runtime.tiny import POISON, UNKNOWN, failing_in, tiny_model

MAX_TOKENS, MAX_LENGTH, MOST_REQUESTS, SHAPE = 48, 16, 5, (3, 4)
PADDING = None


@functools.cache
def forward_of(model, backend):
    def forward(ids, step):
        return model(ids, **step.inputs()).logits

    return forward if backend is None else torch.compile(forward, backend=backend, dynamic=False, fullgraph=True)


def has_requests(machine):
    return bool(machine.histories)


def has_rows(machine):
    return bool(machine.rows)


def has_room(machine):
    return len(machine.histories) < MOST_REQUESTS


class CacheMachine(RuleBasedStateMachine):
    """`histories` holds the tokens that each request should have, and `rows` those that should be selected."""

    def __init__(self, sparse, backends, done):
        super().__init__()
        self.model, self.backends, self.done = tiny_model(sparse), backends, done
        self.cache = latentc.PagedCache(self.model, MAX_TOKENS, MAX_LENGTH, page_size=2)
        self.forward = forward_of(self.model, None)
        self.replay = Replay(self.cache, lambda step, ids: self.run_replayed(step, ids), [], backend=None)
        self.histories, self.rows, self.old_steps = {}, [], []
        self.names, self.drawn = itertools.count(), itertools.count()

    @initialize(data=st.data(), replays_one_shape=st.booleans())
    def start(self, data, replays_one_shape):
        self.draw = data.draw
        if replays_one_shape:
            self.replay = Replay(self.cache, self.run_replayed, [SHAPE], backend=None)

    # What the rules share

    def run_replayed(self, step, ids):
        self.replayed_step = step
        return self.forward(ids, step)

    def new_tokens(self, count):
        return [next(self.drawn) * 11 % POISON for _ in range(count)]

    def any_request(self):
        return self.draw(st.sampled_from(list(self.histories)))

    def any_length(self, name):
        return len(self.histories[name]) - self.draw(st.integers(0, len(self.histories[name])))

    def steppable(self):
        return [name for name, known in self.histories.items() if PADDING not in known and len(known) < MAX_LENGTH]

    def any_step(self):
        names = self.draw(st.lists(st.sampled_from(self.steppable()), min_size=1, max_size=SHAPE[0], unique=True))
        room = {name: min(SHAPE[1], MAX_LENGTH - len(self.histories[name])) for name in names}
        return {name: self.new_tokens(self.draw(st.integers(1, room[name]))) for name in names}

    def changed_alone(self, names):
        if any(name in self.rows for name in names):
            self.rows = []

    def cut(self, name, length):
        self.histories[name] = self.histories[name][:length]
        for step in self.old_steps:
            step["stale"] |= length < step["ends"].get(name, 0)

    def forget(self, name):
        self.cut(name, 0)
        del self.histories[name]

    def append(self, name, added, logits):
        self.histories[name] = self.histories[name] + added
        if real := [place for place, token in enumerate(added) if token is not PADDING]:
            alone = solo_logits(self.model, [token for token in self.histories[name] if token is not PADDING])
            assert_logits(logits[real], alone[-len(real) :])
            self.done["comparisons"] += 1

    def call_model(self, new):
        """A plain forward of the rows, as `generate` makes it."""
        pasts = [self.histories[row] for row in self.rows] if len(new) == len(self.rows) else [[]] * len(new)
        mask = torch.tensor([[token is not PADDING for token in a + b] for a, b in zip(pasts, new, strict=True)])
        ids, positions = padded([token or 0 for token in row] for row in new), (mask.cumsum(1) - 1).clamp_min(0)
        given = {"attention_mask": mask.long(), "position_ids": positions[:, -len(new[0]) :]}
        return self.model(ids, **given, **families.cache_argument(self.model, self.cache)).logits

    def adopt_new_rows(self):
        for row in self.rows:
            assert not self.histories[row]
            self.forget(row)
        self.rows = self.cache.rows
        self.histories |= {row: [] for row in self.rows}

    def advance_rows(self, new):
        with contextlib.suppress(PoolFullError):
            logits = self.call_model(new)
            if len(new) != len(self.rows):
                self.adopt_new_rows()
            for row, added, got in zip(self.rows, new, logits, strict=True):
                self.append(row, added, got)

    def room_of_rows(self):
        return MAX_LENGTH - len(self.histories[self.rows[0]]) if self.rows else MAX_LENGTH

    def any_forward(self, count):
        width, new = self.draw(st.integers(1, min(7, self.room_of_rows()))), []
        for _ in range(count):
            padding = [PADDING] * self.draw(st.integers(0, width - 1))
            real = self.new_tokens(width - len(padding))
            new.append(real + padding if self.draw(st.booleans()) else padding + real)
        return new

    # Requests

    @precondition(has_room)
    @rule()
    def add(self):
        self.cache.add(name := next(self.names))
        self.histories[name] = []

    @precondition(has_requests)
    @rule()
    def remove(self):
        self.cache.remove(name := self.any_request())
        self.changed_alone([name])
        self.forget(name)

    @precondition(has_requests)
    @precondition(has_room)
    @rule(whole=st.booleans())
    def fork(self, whole):
        parent, child = self.any_request(), next(self.names)
        length = None if whole else self.any_length(parent)
        self.cache.fork(parent, child, length)
        self.histories[child] = self.histories[parent][:length]

    @precondition(has_requests)
    @rule()
    def rollback(self):
        name = self.any_request()
        length = self.any_length(name)
        self.cache.rollback(name, len(self.histories[name]) - length)
        self.changed_alone([name])
        self.cut(name, length)

    @precondition(steppable)
    @rule(replayed=st.booleans())
    def step(self, replayed):
        new = self.any_step()
        counts = {name: len(added) for name, added in new.items()}
        with contextlib.suppress(PoolFullError):
            if replayed:
                logits, step = self.replay(counts, padded(new.values())), self.replayed_step
            else:
                step = self.cache.prepare(counts, shape=SHAPE)
                backend = self.draw(st.sampled_from(self.backends))
                logits = forward_of(self.model, backend)(padded(new.values(), SHAPE), step)
            self.changed_alone(new)
            for (name, added), got in zip(new.items(), logits, strict=False):
                self.append(name, added, got)
            ends = {name: len(self.histories[name]) for name in new}
            self.old_steps = [*self.old_steps[-3:], {"step": step, "ends": ends, "stale": False}]

    @rule(count=st.integers(1, 8))
    def leave_nan_behind(self, count):
        self.cache.add("poisoned")
        with contextlib.suppress(PoolFullError):
            self.forward(torch.full((1, count), POISON), self.cache.prepare({"poisoned": count}))
        self.cache.remove("poisoned")

    # Rows

    @precondition(has_room)
    @rule(count=st.integers(1, 2))
    def prefill_new_rows(self, count):
        self.cache.select([])
        self.rows = []
        self.advance_rows(self.any_forward(count))

    @precondition(lambda self: self.rows and self.room_of_rows())
    @rule()
    def advance(self):
        self.advance_rows(self.any_forward(len(self.rows)))

    @precondition(has_requests)
    @rule(count=st.integers(0, 3), decodes=st.integers(0, 2))
    def select(self, count, decodes):
        first = self.any_request()
        alike = [name for name, known in self.histories.items() if len(known) == len(self.histories[first])]
        self.rows = self.draw(st.permutations(alike))[:count]
        self.cache.select(self.rows)
        for _ in range(min(decodes, self.room_of_rows()) if self.rows else 0):
            self.advance_rows([self.new_tokens(1) for _ in self.rows])

    @precondition(has_rows)
    @rule()
    def reorder(self):
        picks = self.draw(st.lists(st.integers(0, len(self.rows) - 1), min_size=1, max_size=3))
        getattr(self.cache, self.draw(st.sampled_from(["reorder_cache", "batch_select_indices"])))(torch.tensor(picks))
        kept = [self.histories[self.rows[pick]] for pick in picks]
        for row in self.rows:
            self.forget(row)
        self.rows = self.cache.rows
        self.histories |= dict(zip(self.rows, kept, strict=True))

    @precondition(has_rows)
    @rule()
    def crop(self):
        length = self.any_length(self.rows[0])
        self.cache.crop(length - len(self.histories[self.rows[0]]))
        for row in self.rows:
            self.cut(row, length)

    # Calls that fail, after which the invariant and every later comparison must still hold

    @precondition(lambda self: any(step["stale"] for step in self.old_steps))
    @rule()
    def run_a_stale_step(self):
        step = self.draw(st.sampled_from([step["step"] for step in self.old_steps if step["stale"]]))
        with contextlib.suppress(ValueError):
            self.forward(torch.full(step.position_ids.shape, POISON), step)

    @precondition(steppable)
    @rule(place=st.sampled_from(["embedding", "layer", "head"]))
    def fail_in_a_replay(self, place):
        new = self.any_step()
        counts, ids = {name: len(added) for name, added in new.items()}, padded(new.values())
        if place == "embedding":
            with pytest.raises((IndexError, PoolFullError)):
                self.replay(counts, ids.fill_(UNKNOWN))
        else:
            with failing_in(self.model.lm_head if place == "head" else self.model.model.layers[1]):
                self.replay(counts, ids)

    @precondition(lambda self: self.rows and self.room_of_rows())
    @rule()
    def fail_in_a_forward(self):
        with failing_in(self.model.model.layers[1]):
            self.call_model(self.any_forward(len(self.rows)))

    @precondition(has_requests)
    @rule()
    def make_a_mistake(self):
        cache, name = self.cache, self.any_request()
        mistakes = {
            "add twice": lambda: cache.add(name),
            "remove nobody": lambda: cache.remove("nobody"),
            "fork onto a request": lambda: cache.fork(name, name),
            "fork too much": lambda: cache.fork(name, "child", MAX_LENGTH + 1),
            "roll back too much": lambda: cache.rollback(name, MAX_LENGTH + 1),
            "roll back a fraction": lambda: cache.rollback(name, 0.5),
            "prepare nobody": lambda: cache.prepare({name: 1, "nobody": 1}),
            "prepare too much": lambda: cache.prepare({name: MAX_LENGTH + 1}),
            "prepare a fraction": lambda: cache.prepare({name: 1}, shape=(1.5, 2)),
            "look ahead a fraction": lambda: cache.prepare({name: 1}, lookahead=0.5),
            "reserve into another shape": lambda: cache.reserve({name: 1}, 0, (1, 1), torch.zeros(2, 3)),
            "replay too few tokens": lambda: self.replay({name: 2}, padded([[1]])),
            "select twice": lambda: cache.select([name, name]),
            "reorder by a fraction": lambda: cache.reorder_cache(torch.tensor([0, 0.5])),
            "repeat less than never": lambda: cache.batch_repeat_interleave(-1),
            "forward too much": lambda: self.call_model([[1] * (MAX_LENGTH + 1)] * 4),
        }
        with pytest.raises((ValueError, KeyError, TypeError, RuntimeError)):
            mistakes[self.draw(st.sampled_from(list(mistakes)))]()

    @invariant()
    def agrees_on_lengths_and_rows(self):
        self.done["operations"] += 1
        assert self.cache.lengths == {name: len(known) for name, known in self.histories.items()}
        assert self.cache.rows == self.rows

    def teardown(self):
        """Every request goes on alone, so that no damage stays unseen."""
        if sys.exc_info()[0] is None:
            for name in list(self.histories):
                self.rows = [name]
                self.cache.select(self.rows)
                if self.room_of_rows():
                    self.advance_rows([self.new_tokens(1)])
                self.cache.remove(name)
            assert self.cache.free_tokens == MAX_TOKENS


def explore(sparse, seed, examples, done, backends=(None,)):
    settings = hypothesis.settings(
        max_examples=examples, stateful_step_count=40, deadline=None, database=None, phases=["generate"],
        suppress_health_check=list(hypothesis.HealthCheck), report_multiple_bugs=False,
    )  # fmt: skip
    machine = hypothesis.seed(seed)(lambda: CacheMachine(sparse, backends, done))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the last forward did not reach|transformers .* expanded keys")
        hypothesis.stateful.run_state_machine_as_test(machine, settings=settings)


@pytest.mark.models
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.once
def test_every_request_equals_its_solo_run(sparse):
    explore(sparse, seed=0, examples=6, done=(done := Counter()))
    assert done["operations"] > 100 and done["comparisons"] > 30


@torch.no_grad()
def main(operations, first_seed=0):
    done = Counter()
    for seed in itertools.count(first_seed):
        if done["operations"] >= operations:
            break
        try:
            explore(bool(seed % 2), seed, 20, done, backends=(None, "eager", without_inductor))
        except (Exception, pytest.fail.Exception):
            done["faults"] += 1
            print(f"seed {seed}:\n{traceback.format_exc()}", flush=True)
    print(f"{done['operations']} operations, {done['comparisons']} comparisons with solo runs, {done['faults']} faults")
    sys.exit(bool(done["faults"]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Work is shared by the live lengths, and no way of sharing it changes the result."""

import dataclasses

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from latentc.kernels.launchers import InterpretingLauncher, RecordingLauncher
from latentc.kernels.targets import INTERPRETER, TARGETS
from latentc.lowering import plans, run_with
from tests.cases import assert_attention, attention_case

BF16 = torch.bfloat16


class SharesLauncher(InterpretingLauncher):
    def run(self, kernel, grid, arguments):
        super().run(kernel, grid, arguments)
        self.shares = arguments["shares"]


def test_a_long_sequence_is_shared_and_short_ones_are_not():
    op, want = attention_case(lengths=(9, 70, 6000, 30), dtype=BF16)
    launcher = SharesLauncher()
    assert_attention(run_with(op, launcher), want, BF16)
    rows, first_row, split, splits = launcher.shares[launcher.shares[:, 0] > 0, :4].T
    assert (first_row == 2 * 4).all() and (rows == 4).all()
    assert split.tolist() == list(range(splits[0])) and len(split) >= 9


@pytest.mark.parametrize("splits", [5, 17, 49])
def test_each_shape_of_merge_takes_every_split(splits, monkeypatch):
    monkeypatch.setattr(plans, "split_count", lambda *_: splits)
    op, want = attention_case(lengths=(64 * splits,), dtype=BF16, sinks=True)
    launcher = SharesLauncher()
    assert_attention(run_with(op, launcher), want, BF16)
    assert launcher.shares[:, 3].tolist() == [splits] * splits


@pytest.mark.parametrize(("live", "with_keys"), [(0, 1), (40, 1), (150, 3), (640, 5)])
def test_only_the_splits_that_have_keys_are_merged(live, with_keys, monkeypatch):
    monkeypatch.setattr(plans, "split_count", lambda *_: 9)
    op, _ = attention_case(lengths=(900,), dtype=BF16, sinks=True, oracle=False)
    op, launcher = dataclasses.replace(op, key_end=torch.tensor([[live]], dtype=torch.int32)), SharesLauncher()
    want = dataclasses.replace(op, q=op.q.double(), q_rope=op.q_rope.double()).reference()
    assert_attention(run_with(op, launcher), want, BF16)
    rows, splits = launcher.shares[:, [0, 3]].T
    assert (splits == with_keys).all() and (rows == (4 if with_keys > 1 else 0)).all()


def test_the_launch_does_not_depend_on_the_lengths():
    op, _ = attention_case(lengths=(900, 900), dtype=BF16, oracle=False)
    recorders = RecordingLauncher(TARGETS[90]), RecordingLauncher(TARGETS[90])
    run_with(op, recorders[0])
    run_with(dataclasses.replace(op, key_end=torch.tensor([[1], [700]], dtype=torch.int32)), recorders[1])
    assert recorders[0].launches == recorders[1].launches


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    sequences=st.lists(st.tuples(st.sampled_from([0, 1, 64, 65, 300, 640]), st.integers(0, 3)), min_size=1, max_size=5),
    multiprocessors=st.integers(1, 9),
    ragged=st.booleans(),
    heads=st.sampled_from([3, 70]),
)
@pytest.mark.slow
def test_any_batch_on_any_card(sequences, multiprocessors, ragged, heads):
    lengths, queries = zip(*sequences, (330, 1), strict=True)
    op, want = attention_case(lengths, list(queries) if ragged else 1, heads, dtype=BF16, left_pad=70 * (heads == 3))
    launcher = InterpretingLauncher(dataclasses.replace(INTERPRETER, multiprocessors=multiprocessors))
    assert_attention(run_with(op, launcher), want, BF16)


@pytest.mark.parametrize(("sequences", "most", "teams"), [(128, 132, 128), (128, 66, 64), (8, 66, 64), (48, 132, 132)])
def test_even_batches_are_cut_between_sequences_where_that_costs_little(sequences, most, teams):
    assert plans.team_count(sequences, most) == teams


@pytest.mark.parametrize(
    ("heads", "terabytes", "splits"),
    [(16, 3.35, 64), (16, 4.8, 128), (32, 3.35, 128)],
    ids=["an H100", "an H200", "more rows"],
)
def test_one_sequence_takes_half_the_multiprocessors_where_those_fill_the_memory(heads, terabytes, splits):
    op, _ = attention_case((32765,), heads=heads, latent=512, rope=64, page_size=64, dtype=BF16, oracle=False)
    recorder = RecordingLauncher(dataclasses.replace(TARGETS[90], bytes_per_second=terabytes * 1e12))
    run_with(op, recorder)
    assert recorder.launches[0].grid == (splits,)

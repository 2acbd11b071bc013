"""The passes' work grows no faster than the model. benchmarks/pass_time.py gives the time."""

import cProfile
import pstats

import pytest

from benchmarks.pass_time import traced_step
from latentc.passes import PIPELINE, run_passes


def calls_made(layers):
    profile = cProfile.Profile()
    profile.runcall(run_passes, traced_step(layers), PIPELINE)
    return pstats.Stats(profile).total_calls


@pytest.mark.slow
def test_ten_times_the_layers_take_at_most_ten_times_the_calls():
    calls_made(1)  # fills the caches that would flatter the deeper model
    assert calls_made(10) <= 10 * calls_made(1)

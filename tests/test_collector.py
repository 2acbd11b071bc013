"""Compiling leaves Python's garbage collector as it found it."""

import gc

import pytest

from latentc.driver.collector import collecting_seldom


@pytest.fixture(autouse=True)
def own_threshold():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


def test_the_threshold_comes_back_after_an_error_and_after_blocks_that_overlap():
    gc.set_threshold(700, 10, 10)
    with pytest.raises(KeyError), collecting_seldom():
        assert gc.get_threshold()[0] > 700
        (other := collecting_seldom()).__enter__()
        raise KeyError
    other.__exit__(None, None, None)
    assert gc.get_threshold() == (700, 10, 10)


@pytest.mark.parametrize("chosen", [0, 10**6])
def test_a_collector_that_is_off_or_seldom_already_is_left_alone(chosen):
    gc.set_threshold(chosen, 10, 10)
    with collecting_seldom():
        assert gc.get_threshold() == (chosen, 10, 10)

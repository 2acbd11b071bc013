"""The tests find small faults that are planted in the kernels."""

import pytest

from tests.kernels.faults import FAULTS, PORTABLE, ROOT, finder_of


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_each_fault_has_one_place(fault):
    assert (ROOT / fault.path).read_text().count(fault.right) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", PORTABLE)
def test_a_planted_fault_is_found(name):
    assert finder_of(name)

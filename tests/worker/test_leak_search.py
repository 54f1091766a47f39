import numpy as np

from tfmem.units import GIB
from tfmem.worker.script.leak_search import what_is_piling_up

STEPS = 4000  # more than there are of any array that another test has left


def test_arrays_are_blamed_only_if_they_hold_enough_of_what_the_host_has_gained():
    kept = [np.zeros((9, 3)) for _ in range(STEPS)]
    assert what_is_piling_up("host", STEPS, STEPS * kept[0].nbytes).startswith("float64[9, 3]")
    assert what_is_piling_up("host", STEPS, GIB) is None
    kept = [np.empty((2**12, 3))[:9] for _ in range(STEPS)]
    assert what_is_piling_up("host", STEPS, GIB).startswith("float64[9, 3]")

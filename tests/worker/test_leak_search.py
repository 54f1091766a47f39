import numpy as np

from tfmem.units import GIB
from tfmem.worker.script.leak_search import Suspects

STEPS = 4000  # more than there are of any array that another test has left


def test_arrays_are_blamed_only_if_they_hold_enough_of_what_the_host_has_gained():
    kept = [np.zeros((9, 3)) for _ in range(STEPS)]
    assert Suspects("host", STEPS, STEPS * kept[0].nbytes).culprit().startswith("float64[9, 3]")
    assert Suspects("host", STEPS, GIB).culprit() is None
    kept = [np.empty((2**12, 3))[:9] for _ in range(STEPS)]
    assert Suspects("host", STEPS, GIB).culprit().startswith("float64[9, 3]")


def test_what_each_step_makes_afresh_is_not_blamed_though_it_is_larger():
    kept = [np.zeros((9, 3)) for _ in range(STEPS)]
    afresh = [np.zeros((9, 5)) for _ in range(STEPS)]
    suspects = Suspects("host", STEPS)
    assert suspects.culprit().startswith(f"float64{list(afresh[0].shape)}")
    afresh = [np.zeros((9, 5)) for _ in range(STEPS)]
    assert suspects.culprit().startswith(f"float64{list(kept[0].shape)}")

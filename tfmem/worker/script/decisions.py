"""Which way to send a branch whose condition rests on a result that was never computed."""

from tfmem.worker.script import results
from tfmem.worker.script.conditions import Condition


def choose(condition: Condition, made_up: bool, is_ending: bool) -> bool | None:
    """Takes each arm that matters once, and otherwise keeps the training going.

    An arm that leaves is taken only as its loop `is_ending`, since all the rest would be lost.
    """
    results.decided_names.update(*(arm.assigns for arm in condition.arms))
    if condition.is_kept:
        return None
    condition.is_in_doubt = True
    in_training = condition.loop is not None and condition.loop.has_stepped
    leaving = [
        arm.leaves in ("fit", "script") or (arm.leaves == "loop" and in_training)
        for arm in condition.arms
    ]
    for answer in (made_up, not made_up):
        arm = condition.arms[answer]
        matters = (arm.works or arm.saves) and not (arm.is_guarded and answer != made_up)
        may_leave = not arm.leaves or (is_ending and arm.leaves != "script")
        if matters and may_leave and not condition.taken[answer]:
            return answer
    return not made_up if leaving[made_up] and not leaving[not made_up] else made_up


def is_unsettled(condition: Condition) -> bool:
    """Whether there is an arm that is still to be taken, or one to be kept from leaving."""
    return not condition.is_kept and (
        not all(condition.taken) or any(arm.leaves for arm in condition.arms)
    )

"""An optimizer's count of its updates, which no kernel adds to on the simulated card."""

import sys
import weakref
from typing import Any

from tfmem.worker.error_boundary import Call
from tfmem.worker.script import sites

_told = weakref.WeakKeyDictionary[Any, int]()  # the count that each optimizer was last given


def on_read(call: Call) -> Any:
    """Gives the variable its true value as the script asks for it between two steps."""
    optimizer, shortening = call.arguments[0], sites.shortening
    if shortening and not shortening.is_in_a_step():
        count, variable = shortening.updates[id(optimizer)], optimizer._iterations
        if optimizer not in _told:
            weakref.finalize(optimizer, shortening.updates.pop, id(optimizer), None)
        if count != _told.setdefault(optimizer, 0) and getattr(variable, "_value", 0) is not None:
            _told[optimizer] = count
            variable.assign(sys.modules["numpy"].int64(count))  # TensorFlow keeps plain numbers
    return call()

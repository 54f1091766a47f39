"""One folder for each framework, with the same files in each. A backend only reports and obeys.

backend.py  reads memory and records the trace, for a `Session`
devices.py  applies a job's settings to the framework's pool
events.py   tells a script's monitor what happens, as a `Watcher`
data.py     looks at the batches of a data set and gives others, so that a loop can be shortened
origins.py  ties each op to the layer and the line behind it
steps.py    runs a step of the model that `--model` builds
"""

import importlib
from typing import Any


def part_of(backend: str, file: str) -> Any:
    """A backend's module. It is found by name, as importing it imports the framework."""
    return importlib.import_module(f"{__name__}.{backend}.{file}")

"""GPU memory diagnostics for TensorFlow and Keras.

The names exported here and by tfmem.remedies are the whole public API. Importing these does
not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfmem.errors import TfmemError, TooLateError, UsageError
from tfmem.version import __version__

if TYPE_CHECKING:
    from tfmem.api.assertion import assert_fits
    from tfmem.api.diagnose import profile
    from tfmem.api.explain import Explanation, explain_error
    from tfmem.api.plan import what_fits
    from tfmem.api.report import load
    from tfmem.api.results import Plan, Report
    from tfmem.api.run import profile_script
    from tfmem.device.settings import LogicalDevice, configure
    from tfmem.live.callback import MemoryCallback
    from tfmem.live.guard import OomGuard, TooManySkipsError
    from tfmem.live.isolation import isolate
    from tfmem.live.tracking import track

__all__ = [
    "Explanation",
    "LogicalDevice",
    "MemoryCallback",
    "OomGuard",
    "Plan",
    "Report",
    "TfmemError",
    "TooLateError",
    "TooManySkipsError",
    "UsageError",
    "__version__",
    "assert_fits",
    "configure",
    "explain_error",
    "isolate",
    "load",
    "profile",
    "profile_script",
    "track",
    "what_fits",
]

# Each is imported when it is first used, as a worker may be where their libraries are not.
_MODULES = {
    "profile": "api.diagnose",
    "profile_script": "api.run",
    "assert_fits": "api.assertion",
    "Explanation": "api.explain",
    "explain_error": "api.explain",
    "what_fits": "api.plan",
    "load": "api.report",
    "Plan": "api.results",
    "Report": "api.results",
    "LogicalDevice": "device.settings",
    "configure": "device.settings",
    "MemoryCallback": "live.callback",
    "OomGuard": "live.guard",
    "TooManySkipsError": "live.guard",
    "isolate": "live.isolation",
    "track": "live.tracking",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tfmem' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tfmem.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

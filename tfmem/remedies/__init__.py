"""Ways to train in less memory, on Keras 3 and tf-keras. Each of these imports TensorFlow.

Those for PyTorch, which do not, are in `tfmem.remedies.pytorch`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmem.remedies._accumulation import accumulate_gradients
    from tfmem.remedies._accumulation_in_fit import accumulate
    from tfmem.remedies._adafactor import LeanAdafactor, lighten_optimizer
    from tfmem.remedies._masked_logits import masked_lm_loss
    from tfmem.remedies._recompute import recompute

__all__ = [
    "LeanAdafactor",
    "accumulate",
    "accumulate_gradients",
    "lighten_optimizer",
    "masked_lm_loss",
    "recompute",
]
_MODULES = ("_adafactor", "_accumulation", "_accumulation_in_fit", "_masked_logits", "_recompute")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = [importlib.import_module(f"{__name__}.{each}") for each in _MODULES]
    return next(getattr(each, name) for each in modules if hasattr(each, name))


def __dir__() -> list[str]:
    return __all__

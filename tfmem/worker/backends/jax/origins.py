"""Where ops come from on JAX, which keeps the name of each scope in the programs it compiles."""

from contextlib import AbstractContextManager
from typing import Any

import jax

from tfmem.job.protocol import SITE_SCOPE
from tfmem.worker.error_boundary import Call
from tfmem.worker.keras.origins import LayerUse, OriginTracker
from tfmem.worker.patches import patch
from tfmem.worker.stack import users_files


class JaxOrigins(OriginTracker):
    def __init__(self) -> None:
        super().__init__()
        patch("call_statelessly", self._on_stateless_call)  # as the trainer calls a model

    def _on_stateless_call(self, call: Call) -> Any:
        with self.using(call.arguments[0]):
            return call()

    def _files(self) -> set[str]:
        return super()._files() | set(users_files())

    def _within(self, call: LayerUse) -> AbstractContextManager[object]:
        scope: Any = jax.named_scope(f"{SITE_SCOPE}{self.number(call.stack, call.path)}")
        return scope  # type: ignore[no-any-return]

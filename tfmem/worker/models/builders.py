"""Which class builds each kind of source. Only that one is imported, as each is slow to."""

import pkgutil
from typing import TYPE_CHECKING

from tfmem.job.protocol import Job
from tfmem.job.source import (
    Application,
    Factory,
    HubModel,
    KerasFile,
    Preset,
    SavedModel,
    TorchModel,
)

if TYPE_CHECKING:
    from tfmem.worker.models.subject import Subject

_BUILDERS: dict[type, str] = {
    HubModel: "hub_model:FromHub",
    TorchModel: "torch_model:FromTorchClass",
    Preset: "preset_model:FromPreset",
    Application: "keras_model:FromApplication",
    SavedModel: "saved_model:FromSavedModel",
    KerasFile: "keras_model:FromFile",
    Factory: "keras_model:FromFactory",
}


def make_subject(job: Job) -> "Subject":
    builder: type[Subject] = pkgutil.resolve_name(f"{__package__}.{_BUILDERS[type(job.source)]}")
    return builder(job.workload, job.source)

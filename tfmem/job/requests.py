"""Turning a caller's arguments into checked jobs, before TensorFlow is imported."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from tfmem.capture.workload import BACKENDS, MODELS_CHOICES, SHARDINGS, Workload
from tfmem.device import nvml
from tfmem.device.cards import known_context_bytes
from tfmem.errors import UsageError, suggest
from tfmem.job.checks import check_backend, check_source, check_workload
from tfmem.job.configs import find_source, parse_overrides
from tfmem.job.environments import find_python
from tfmem.job.protocol import Job
from tfmem.job.source import TorchModel
from tfmem.job.target import Target
from tfmem.job.versions import require_tensorflow
from tfmem.units import parse_size

MOST_MODELS = 8

_WORKED_OUT = ("context_bytes", "others_bytes", "own_card", "grows_by_default")
TARGET_OPTIONS = [
    *(name for name in Target.__struct_fields__ if name not in _WORKED_OUT),
    *("context_size", "held_by_others"),
]
_OPTIONS = [
    *(name for name in Workload.__struct_fields__ if name != "as_compiled"),
    *(*TARGET_OPTIONS, "mixed_precision"),
]

_Record = TypeVar("_Record")
Models = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def as_list(value: Any, name: str) -> list[Any]:
    """A list from a list, a comma list or one value."""
    if isinstance(value, os.PathLike):
        value = [value]
    elif isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    elif not isinstance(value, Sequence):
        value = [value]
    if not value:
        raise UsageError(f"{name} is empty. Give one value, or several with commas between.")
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]


def default_policy() -> str:
    """That of a program started here which sets none."""
    return "growth" if os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true" else "greedy"


def make_target(options: Mapping[str, Any]) -> Target:
    given = {name: value for name, value in options.items() if value is not None}
    given["context_bytes"] = known_context_bytes(given.get("context_size"))
    if "held_by_others" in given:
        given["others_bytes"] = parse_size(given["held_by_others"], "held_by_others")
    for name in given.keys() & {"memory_limit", "process_limit"}:
        given[name] = str(given[name])
    if "python" in given:
        given["python"] = find_python(given["python"])
    given["grows_by_default"] = default_policy() == "growth"
    if given.get("device", "auto") == "auto" and "card" not in given:
        given["own_card"] = nvml.first_card()
    target = Target(**_pick(given, Target))
    target.check()
    return target


def refuse_unknown(options: Mapping[str, Any], known: list[str]) -> None:
    for name in options.keys() - known:
        raise UsageError(f"There is no option {name!r}.{suggest(name, known)}")


def checked(record: _Record) -> _Record:
    """The same record, if each of its fields has the type that it should."""
    try:
        return msgspec.json.decode(msgspec.json.encode(record), type=type(record))
    except (msgspec.ValidationError, TypeError, UnicodeError) as error:
        raise UsageError(f"An option has a value of the wrong kind: {error}.") from None


def make_jobs(model: Models, options: Mapping[str, Any]) -> list[Job]:
    """A job for each model. `options` has the fields of a Workload and a Target, by flag name."""
    refuse_unknown(options, _OPTIONS)
    target = make_target(options)
    if options.get("xla") is False and "jax" in str(options.get("backend")):
        raise UsageError("JAX always compiles with XLA. Leave out --noxla.")
    if options.get("mode") == "generate" and target.gpus > 1:
        raise UsageError("Generation runs on one card. Leave out --gpus.")
    options = {name: value for name, value in options.items() if value is not None}
    if options.get("mixed_precision") and options.get("precision", "float32") == "float32":
        options["precision"] = "mixed_float16"
    if isinstance(options.get("input_shape"), str):
        options["input_shape"] = _parse_shape(options["input_shape"])
    if isinstance(options.get("config_overrides"), str):
        options["config_overrides"] = parse_overrides(options["config_overrides"])

    models = as_list(model, "model")
    unchosen = tuple(name for name in MODELS_CHOICES if name not in options)
    usual = "causal_lm" if options.get("mode") == "generate" else "classification"
    tasks = as_list(options.pop("task", usual), "task")
    if len(models) > MOST_MODELS:
        raise UsageError(f"At most {MOST_MODELS} models can be compared, not {len(models)}.")
    if len(tasks) not in (1, len(models)):
        raise UsageError(f"Give one task, or one for each of the {len(models)} models.")
    backends = dict.fromkeys(as_list(options.pop("backend", BACKENDS[0]), "backend"))
    shardings = dict.fromkeys(as_list(options.pop("sharding", SHARDINGS[0]), "sharding"))
    given = _pick(options, Workload)
    workloads = [
        Workload(model=name, task=tasks[n % len(tasks)], backend=backend, sharding=way, **given)
        for n, name in enumerate(models)
        for backend in backends
        for way in shardings
    ]
    for workload in workloads:
        check_workload(workload)
        if workload.sharding != SHARDINGS[0] and target.gpus == 1:
            raise UsageError("--sharding needs several cards. Add --gpus=4, or leave it out.")
    return [_job(workload, target, unchosen) for workload in workloads]


def _parse_shape(text: str) -> tuple[int | None, ...]:
    axes = re.split(r"[\s,x]+", text.strip("()[], "))
    if not all(re.fullmatch(r"[0-9]{1,9}|None", axis) for axis in axes):
        raise UsageError(f"input_shape cannot be {text!r}. Write one sample's, as in 224,224,3.")
    return tuple(None if axis == "None" else int(axis) for axis in axes)


def _pick(options: Mapping[str, Any], record: type[msgspec.Struct]) -> dict[str, Any]:
    return {name: options[name] for name in record.__struct_fields__ if name in options}


def _job(workload: Workload, target: Target, unchosen: tuple[str, ...]) -> Job:
    on_jax = workload.backend == "jax"
    needs_keras_3 = bool(workload.lora_rank or workload.quantize or on_jax)
    source = find_source(workload.model, needs_keras_3, target.python, workload.backend == "torch")
    if not isinstance(source, TorchModel):
        require_tensorflow(target.python)  # with which a Keras model's batches are made
    check_backend(workload, source, target)
    if workload.backend == "torch":
        unchosen = (
            () if isinstance(source, TorchModel) else tuple(n for n in unchosen if n != "xla")
        )
    if on_jax:
        workload = msgspec.structs.replace(workload, xla=True)
        unchosen = tuple(name for name in unchosen if name != "xla")
    if not source.needs_tf_keras:
        workload = msgspec.structs.replace(workload, as_compiled=unchosen)
    job = Job(workload=workload, source=source, target=target)
    check_source(workload, job.source)
    return checked(job)

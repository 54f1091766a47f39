"""What can be told of a script's models from the layers it called and the variables it made."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tfmem.capture.records import ModelFacts
from tfmem.job.protocol import PhaseReading
from tfmem.structs import replace
from tfmem.worker.keras.config_facts import facts_of_config


def describe_models(
    models: Iterable[Any], phases: Sequence[PhaseReading], device: str
) -> ModelFacts:
    made = [each for phase in phases for each in phase.variables if each.is_on(device)]
    weights = [each for each in made if each.category == "weights"]
    slots = [each.bytes * each.shards for each in made if each.category == "optimizer"]
    configs = (vars(model).get("config") for model in models)
    config = next((each for each in configs if hasattr(each, "model_type")), None)
    # Counters and the states of metrics and random generators are variables too.
    parameters = [math.prod(w.shape) * w.shards for w in weights if w.shape and "float" in w.dtype]
    return replace(
        facts_of_config(config),
        parameters=sum(parameters) or None,
        weight_bytes=sum(each.bytes * each.shards for each in weights) or None,
        optimizer_bytes=sum(slots) or None,
    )

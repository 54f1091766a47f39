"""Choosing transformers' config and model classes."""

import importlib
from typing import Any

from tfmem.capture.workload import FRAMEWORKS, Workload
from tfmem.errors import UsageError, suggest
from tfmem.job.checks import check_config
from tfmem.text import first_line

_TABLES = {
    "classification": ["SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION"],
    "base": [""],
    "question_answering": ["QUESTION_ANSWERING"],
    "masked_lm": ["MASKED_LM"],
    "causal_lm": ["CAUSAL_LM"],
    "seq2seq": ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"],
}


def _class_name(model_type: str, task: str, backend: str) -> str | None:
    module, prefix = ("modeling_auto", "") if backend == "torch" else ("modeling_tf_auto", "TF_")
    tables = importlib.import_module(f"transformers.models.auto.{module}")
    for table in _TABLES[task]:
        names = getattr(tables, f"{prefix}MODEL{table and '_FOR_'}{table}_MAPPING_NAMES")
        if model_type in names:
            name = names[model_type]
            return name if isinstance(name, str) else name[0]
    return None


def model_class_name(workload: Workload, model_type: str) -> str:
    name = _class_name(model_type, workload.task, workload.backend)
    if name:
        return name
    tasks = [task for task in _TABLES if _class_name(model_type, task, workload.backend)]
    framework = FRAMEWORKS[workload.backend]
    if tasks:
        raise UsageError(
            f"transformers has no {framework} {workload.task} model for {workload.model} "
            f"({model_type}). Use --task={' or --task='.join(reversed(tasks))}."
        )
    raise UsageError(
        f"transformers has no {framework} class for {workload.model} (model_type "
        f"{model_type!r}), and tfmem runs no code from a model's repository. Choose an "
        "architecture that has one, such as bert, roberta, gpt2 or t5."
    )


def build_config(workload: Workload, values: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[values["model_type"]]
    aliases = config_class.attribute_map
    overrides = {aliases.get(key, key): value for key, value in workload.config_overrides.items()}
    if "num_labels" in overrides:
        values = {key: value for key, value in values.items() if "label" not in key}
    try:
        known = {*config_class(**values).to_dict(), *aliases, "num_labels"}
        config = config_class(**{**values, **overrides})
    except Exception as error:
        raise UsageError(
            f"The config of {workload.model} is not valid: {first_line(error)}"
        ) from None
    for key in overrides.keys() - known:
        raise UsageError(
            f"The config of {workload.model} has no {key} to override.{suggest(key, known)}"
        )
    check_config(workload, config.to_dict())
    if workload.task == "classification" and config.pad_token_id is None:
        config.pad_token_id = 0  # GPT-2 and its kin refuse a batch without one
    if workload.task == "causal_lm":
        config.is_decoder = True
    if config.is_encoder_decoder and config.decoder_start_token_id is None:
        config.decoder_start_token_id = config.pad_token_id
    return config

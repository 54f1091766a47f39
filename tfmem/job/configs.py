"""Finding the model that a name stands for: built in, on disk or on the hub. No code is run."""

import json
import math
import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tfmem.errors import TfmemError, UsageError, suggest
from tfmem.job import presets
from tfmem.job.architectures import APPLICATIONS, BUILT_IN, find_application, find_built_in, hub_id
from tfmem.job.checks import SIZE_BOUNDS
from tfmem.job.keras_files import (
    read_h5_file,
    read_keras_file,
    read_saved_model,
    refuse_code,
    saved_model_folder,
)
from tfmem.job.language_models import LANGUAGE_MODELS, find_language_model
from tfmem.job.source import Application, Factory, HubModel, Preset, Source, TorchModel
from tfmem.job.versions import HUB_INSTALL, require_keras_hub
from tfmem.text import read_text
from tfmem.units import MIB

_LARGEST_CONFIG = 16 * MIB
# Hjson takes a bare word for a string. These are Python's, as in a config that was printed.
_WORDS = {"True": True, "False": False, "None": None, "NaN": math.nan, "Infinity": math.inf}
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


def local_config(model: str) -> Path | None:
    """The config file that a model's name points to, if the name is a path that exists."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib's raises on "~nobody")
    try:
        if not path.is_dir():
            return path if path.exists() else None
    except OSError:
        return None
    is_known = find_built_in(model) or find_language_model(model) or find_application(model)
    if (path / "config.json").exists() or saved_model_folder(path) or not is_known:
        return path / "config.json"
    return None  # a folder of outputs named after a built-in model is not that model


def find_source(
    model: str, needs_keras_3: bool = False, python: str | None = None, on_torch: bool = False
) -> Source:
    """What the value of --model stands for. transformers builds what it can, if that will do."""
    module, _, function = model.rpartition(":")
    given = Path(os.path.expanduser(model))  # noqa: PTH111
    suffix, path = given.suffix.lower(), local_config(model)
    if module and function.isidentifier() and path is None:
        return Factory(module, function)
    if suffix in (".py", ".ipynb") and not os.path.isdir(given):  # noqa: PTH112 (never raises)
        raise UsageError(
            f"{model} is a program, not a model. Measure it with `tfmem run {shlex.quote(model)}`, "
            f"or find its largest batch with `tfmem plan {shlex.quote(model)}`."
        )
    if suffix == ".keras":
        return read_keras_file(given)
    if suffix in (".h5", ".hdf5"):
        return read_h5_file(given)
    if path and (folder := saved_model_folder(given)):
        return read_saved_model(folder)
    if path is None and (name := find_application(model)):
        return Application(name)
    config, location = (
        (_read_config(path), str(path.parent.absolute())) if path else _by_name(model)
    )
    if presets.is_keras_hubs_own(config):
        refuse_code(model, config)
    kind = config.get("model_type")
    if on_torch and kind and not presets.is_keras_hubs_own(config):
        return TorchModel(config)
    wants_keras_hub = needs_keras_3 or (not path and location == model)
    if (
        kind is None
        or kind in presets.ONLY_IN_KERAS_HUB
        or (wants_keras_hub and kind in presets.IN_BOTH)
    ):
        require_keras_hub(model, python)
        return Preset(config, location)
    return HubModel(config)


def _by_name(model: str) -> tuple[dict[str, Any], str]:
    """A config, and the name by which KerasHub would load its weights."""
    name = model.removeprefix("hf://")
    if config := find_built_in(name):
        return config, f"hf://{hub_id(name)}"
    if found := find_language_model(name):
        return found
    if model.startswith("kaggle://"):
        require_keras_hub(model)
    handles = {} if "/" in model else presets.kaggle_handles()
    if model.startswith("kaggle://") or model in handles:
        handle = handles.get(model) or model.removeprefix("kaggle://")
        return _read_config(presets.download_from_kaggle(model, handle)), model
    return _read_config(_download_config(name, handles)), f"hf://{name}"


def _with_values(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: _WORDS.get(each, each) if isinstance(each, str) else each for key, each in pairs}


def _read_config(path: Path) -> dict[str, Any]:
    import hjson

    text = read_text(path, "model config", _LARGEST_CONFIG).rstrip("\x1a\0")
    try:
        config = hjson.loads(re.sub(r"(?m)```\w*\s*$", "", text), object_pairs_hook=_with_values)
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid JSON ({error}). Repair it, or save it again with "
            "config.save_pretrained."
        ) from None
    if isinstance(config, dict) and (presets.is_keras_hubs_own(config) or presets.is_timms(config)):
        return config
    model_type = config.get("model_type") if isinstance(config, dict) else None
    if not isinstance(model_type, str):
        raise UsageError(
            f'{path} does not say which architecture it is. Add one, as in "model_type": "bert".'
        )
    for key in config.keys() & SIZE_BOUNDS:
        if re.fullmatch(r"[0-9]{1,12}(\.0*)?", str(config[key]).strip()):
            config[key] = int(float(config[key]))
    return {**config, "model_type": model_type.strip().lower()}


def _download_config(model: str, preset_names: Collection[str]) -> Path:
    near = suggest(model, [*BUILT_IN, *LANGUAGE_MODELS, *APPLICATIONS, *preset_names])
    if not preset_names and re.fullmatch(r"[a-z0-9.]+(_[a-z0-9.]+)+", model):
        near += f" A preset of KerasHub's needs the extra [hub]: {HUB_INSTALL}"
    if model.endswith(".json") or not _HUB_ID.fullmatch(model):
        raise UsageError(f"There is no file or folder {model!r}, and it is not a hub id.{near}")

    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    missing = (errors.RepositoryNotFoundError, errors.HFValidationError)
    otherwise = near or " Give a folder or a config.json, or a built-in model (see --help)."
    try:
        return Path(hf_hub_download(model, "config.json"))
    except errors.GatedRepoError:
        raise UsageError(
            f"{model} is gated. Accept its terms on the hub and run `hf auth login` or set "
            "HF_TOKEN, or give a copy of its config.json as --model."
        ) from None
    except Exception as error:  # whose family is that of the hub client's library for HTTP
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if trouble := _hubs_trouble(cause, is_missing=isinstance(error, missing)):
            raise TfmemError(f"{model!r} is not built in, and {trouble}{otherwise}") from None
    raise UsageError(
        f"Unknown model {model!r}: it is not built in or on disk, and the hub gave no config "
        f"for it. A private one needs `hf auth login`.{otherwise}"
    )


def _hubs_trouble(cause: BaseException | None, is_missing: bool) -> str | None:
    """None if the hub has no such model. It also says 401 of those, to a caller with no token."""
    response: Any = getattr(cause, "response", None)
    status, kind = getattr(response, "status_code", 0), type(cause).__name__
    if status == 401 and (not is_missing or "Authorization" in response.request.headers):
        return "the hub asks for a valid token (HTTP 401). Run `hf auth login`, or set HF_TOKEN."
    if status == 403:
        return (
            "access to it was refused (HTTP 403), by the hub or by a proxy. Check that your token "
            "may read it, and HF_ENDPOINT and HTTPS_PROXY."
        )
    if status == 407 or kind == "ProxyError":
        return "the proxy would not connect to the hub. Check HTTPS_PROXY and NO_PROXY."
    if kind == "SSLError" or "[SSL" in str(cause):
        return (
            "the connection to the hub failed in TLS. Behind a proxy with a certificate of its "
            "own, set REQUESTS_CA_BUNDLE to that certificate's file."
        )
    if status == 429:
        return "the hub's rate limit was reached (HTTP 429). Wait a few minutes, or set HF_TOKEN."
    if status >= 500 or status == 408:
        return f"the hub has an outage (HTTP {status}). Try again later."
    if is_missing or status == 404:
        return None
    why = f"HTTP {status}" if status else getattr(cause, "strerror", None)
    return f"the hub cannot be reached to look for it{f' ({why})' if why else ''}."


def parse_overrides(text: str) -> dict[str, Any]:
    """Reads "vocab_size=1000,hidden_act=relu". A value is JSON, or else a plain word."""
    overrides: dict[str, Any] = {}
    for item in filter(str.strip, re.split(r",(?![^\[]*\])", text)):
        key, _, value = (part.strip() for part in item.partition("="))
        if not key.isidentifier() or not value:
            raise UsageError(
                f"config_overrides cannot have {item!r}. Write name=value pairs, as in "
                "vocab_size=1000,num_hidden_layers=2."
            )
        try:
            overrides[key] = json.loads({"True": "true", "False": "false"}.get(value, value))
        except ValueError:
            overrides[key] = value
    return overrides

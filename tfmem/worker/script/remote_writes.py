"""Holds back a simulated run's output where the file shield cannot see it go."""

import functools
import re
import shutil
import tempfile
from types import SimpleNamespace
from typing import Any

from tfmem.errors import TfmemError
from tfmem.worker.error_boundary import Call
from tfmem.worker.patches import after_import, patch

_CHANGES_THE_HUB = re.compile(r"(?:create|upload|preupload|delete|update|move|merge|super)_\w+")
_REMOTE = re.compile(r"(?!file://|ram://)[a-z][a-z0-9]*://")

held_back: dict[str, None] = {}


def install() -> None:
    after_import("huggingface_hub.hf_api", _skip_changes_to_the_hub, is_vital=True)
    patch("push_with_git", _refuse_git, is_vital=True)
    patch("save_safetensors", _save_through_the_shield, is_vital=True)
    patch("change_file", functools.partial(_refuse_remote, 0), is_vital=True)
    patch("write_to_second", functools.partial(_refuse_remote, 1), is_vital=True)


def _skip_changes_to_the_hub(module: Any) -> None:
    def record(name: str, /, *arguments: Any, **options: Any) -> Any:
        named = [options.get("repo_id"), *arguments]
        repository = next((each for each in named if isinstance(each, str)), "")
        held_back[f"the hub: {name} {repository}".strip()] = None
        return SimpleNamespace(repo_id=repository, commit_url="", pr_url=None, url="")

    for name in filter(_CHANGES_THE_HUB.fullmatch, dir(module.HfApi)):
        for owner in (module, module.HfApi):
            setattr(owner, name, functools.partial(record, name))


def _refuse_git(_: Call) -> None:
    raise TfmemError(
        "The script pushes to the hub with git, and a simulated run's weights are garbage, so it "
        "was stopped. Leave the push out, or use --device=cpu."
    )


def _save_through_the_shield(call: Call) -> None:
    """Copies the file into place. safetensors would rename it with a system call of its own."""
    filename = call.get(1, "filename")
    with tempfile.TemporaryDirectory() as folder:
        call.set(1, "filename", f"{folder}/tensors")
        call()
        try:
            shutil.copyfile(f"{folder}/tensors", filename)
        except OSError as error:
            call.fail(error)


def _refuse_remote(place: int, call: Call) -> Any:
    for path in (call.get(place, "file_prefix"), call.options.get("logdir", "")):
        path = path.numpy() if hasattr(path, "numpy") else path
        text = path.decode(errors="replace") if isinstance(path, bytes) else str(path)
        if _REMOTE.match(text):
            raise TfmemError(
                f"The script writes to {text}, which tfmem cannot hold back, and a simulated run's "
                "output is garbage, so it was stopped. Give it a local path, or use --device=cpu."
            )
    return call()

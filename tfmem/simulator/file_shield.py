"""The environment in which a process's changes to files go to a shadow, and are thrown away."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tfmem.errors import TfmemError
from tfmem.files import plain_temporary_root
from tfmem.simulator.landlock import confine_writes_to
from tfmem.simulator.libraries import SHIELD
from tfmem.units import MIB

_LIBRARY, _LOOKS = "shield.so", "looks"
_LONGEST_LOOKS = 64 * MIB


class Look(NamedTuple):
    """A path that a process opened or asked about, whether or not anything was there."""

    path: bytes
    is_listing: bool


@dataclass(frozen=True)
class Shield:
    variables: dict[str, str]
    folder: Path

    def held_back(self) -> list[str]:
        """The paths that the process meant to change. A new folder stands for all within it."""
        paths: dict[Path, None] = {}
        for entry in filter(None, (self.folder / "journal").read_bytes().split(b"\0")):
            path = Path(os.fsdecode(entry))
            while not os.path.lexists(path.parent):
                path = path.parent
            if path.name != "keras.json":  # which Keras writes when it is first imported
                paths[path] = None
        existing_first = sorted(paths, key=lambda path: not os.path.lexists(path))
        return [str(path) for path in existing_first]

    def looks(self) -> list[Look] | None:
        """All that the process has looked at. None if that is not known, or not only files."""
        record = self.folder / _LOOKS
        if not record.exists() or record.stat().st_size > _LONGEST_LOOKS:
            return None
        entries = sorted(set(filter(None, record.read_bytes().split(b"\0"))))
        if any(each.startswith(b"N") for each in entries):
            return None
        return [Look(each[1:], each.startswith(b"D")) for each in entries]

    def discard_changes(self) -> None:
        for path in self.folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name not in (_LIBRARY, _LOOKS, "open"):
                path.unlink()
        _make_shadow(self.folder)


def _make_shadow(folder: Path) -> None:
    for part in ("tmp", "copies", "folders", "unfolding"):
        (folder / part).mkdir()
    os.symlink("/././", folder / "root")  # noqa: PTH211 (a stand-in, whose dots pathlib drops)
    (folder / "journal").touch()


def _download_folders(variables: Mapping[str, str]) -> list[Path]:
    """Caches of what was fetched. Nothing that a simulated run computes goes into them."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (pathlib's raises where there is none)
    hub = Path(
        variables.get("HF_HOME")
        or Path(variables.get("XDG_CACHE_HOME") or home / ".cache", "huggingface")
    )
    keras = Path(variables.get("KERAS_HOME") or home / ".keras")
    folders = [Path(variables.get("HF_HUB_CACHE") or hub / "hub"), hub / "xet", keras / "datasets"]
    for folder in folders:
        with suppress(OSError):  # or the folders above it would be made in the shadow
            folder.mkdir(parents=True, exist_ok=True)
    return [folder.absolute() for folder in folders]


@contextmanager
def shielded(
    base: Mapping[str, str], open_folders: Sequence[Path], notes_looks: bool = False
) -> Iterator[Shield]:
    """Makes a shadow. Changes are real only in `open_folders`, download caches and its TMPDIR."""
    root = plain_temporary_root()
    with TemporaryDirectory(prefix="tfmem-shadow-", dir=root, ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        if not SHIELD.exists() or any(letter in str(folder) for letter in " :\n"):
            raise TfmemError(
                "A simulated run needs tfmem's file shield, which was not compiled or cannot be "
                "loaded from TMPDIR. Reinstall tfmem with a C compiler, or use --device=cpu."
            )
        _make_shadow(folder)
        if notes_looks:
            (folder / _LOOKS).touch()
        (folder / _LIBRARY).symlink_to(SHIELD)  # which finds its shadow beside this name
        real = [*map(Path, ("/dev", "/proc", "/sys")), folder / "tmp", *open_folders]
        real += _download_folders(base)
        (folder / "open").write_bytes(b"\n".join(os.fsencode(os.path.realpath(e)) for e in real))
        variables = {
            **base,
            "LD_PRELOAD": f"{folder / _LIBRARY} {base.get('LD_PRELOAD', '')}".strip(),
            "TMPDIR": str(folder / "tmp"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "WANDB_MODE": "disabled",
        }
        yield Shield(variables, folder)


def require_shield() -> bool:
    """Checks that this process has the shield, as the loader only warns.

    Returns whether Landlock now refuses the writes that go round it.
    """
    if SHIELD.name not in Path("/proc/self/maps").read_text(errors="replace"):
        raise TfmemError(
            "The file shield did not load, so the script was not run. Use --device=cpu."
        )
    folder = Path(os.environ["LD_PRELOAD"].split()[0]).parent
    return confine_writes_to(
        [str(folder), *os.fsdecode((folder / "open").read_bytes()).split("\n")]
    )

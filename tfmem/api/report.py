"""tfmem.load: what `python -m tfmem.report` does."""

import os
from collections import defaultdict
from pathlib import Path

from tfmem.api.results import Report
from tfmem.capture.layout import CAPTURE_FILE, PAGE_FILE, PROFILE_FOLDER
from tfmem.capture.scripts import SAMPLES_FILE
from tfmem.capture.store import Run, read_capture
from tfmem.errors import UsageError

MOST_RUNS = 12


def load(*paths: str | os.PathLike[str]) -> Report:
    """Reads saved captures, TensorBoard log folders, .xplane.pb files or PyTorch's snapshots.

    Several are compared.
    """
    return Report(load_runs([Path(path) for path in paths]))


def load_runs(paths: list[Path]) -> list[Run]:
    if not paths:
        raise UsageError("Name a capture's folder, a TensorBoard log folder or an .xplane.pb file.")
    sources = [source for path in paths for source in _sources(path.absolute())]
    if len(sources) > MOST_RUNS:
        raise UsageError(
            f"That is {len(sources)} captures, and at most {MOST_RUNS} can be compared. "
            "Name the ones you want."
        )
    return [_read(source) for source in sources]


def _sources(path: Path) -> list[list[Path]]:
    """The files of each run under a path: one capture, or one trace for each host."""
    if not path.exists():
        raise UsageError(f"There is no file or folder {path}.")
    if not path.is_dir():
        beside = path.with_name(CAPTURE_FILE)
        return [[beside if path.name == PAGE_FILE and beside.exists() else path]]
    if own := _capture_in(path):
        return [[own]]
    captures = list(filter(None, map(_capture_in, path.glob("[!.]*"))))
    if captures:
        return [[file] for file in sorted(captures, key=lambda file: file.stat().st_mtime)]
    sessions: dict[Path, list[Path]] = defaultdict(list)
    for file in sorted(path.rglob("*.xplane.pb")):
        sessions[file.parent].append(file)
    if not sessions:
        raise UsageError(
            f"{path} holds no {CAPTURE_FILE} and no .xplane.pb file. A TensorBoard log folder "
            "has one only if the profiler ran (profile_batch in the Keras callback)."
        )
    # The profiler names sessions by their time, so this leaves the newest of each run.
    return list({folder.parent: files for folder, files in sessions.items()}.values())


def _capture_in(folder: Path) -> Path | None:
    """The folder's capture, or else the samples that a killed run has left."""
    return next(filter(Path.exists, (folder / CAPTURE_FILE, folder / SAMPLES_FILE)), None)


def _read(files: list[Path]) -> Run:
    first = files[0]
    if first.name == SAMPLES_FILE:
        from tfmem.analysis.script_captures import capture_of_samples

        return Run(capture_of_samples(first), None, None)
    if first.suffix in (".pickle", ".pkl"):
        from tfmem.analysis.foreign import capture_of_snapshot

        return Run(capture_of_snapshot(first), None, None)
    if first.suffix != ".pb":
        profile = first.with_name(PROFILE_FOLDER)
        return Run(read_capture(first), first.parent, profile if profile.is_dir() else None)

    from tfmem.analysis.foreign import capture_of_traces

    in_log_folder = first.parts[-4:-2] == ("plugins", "profile")
    log_folder = first.parents[3] if in_log_folder else None
    title = f"{log_folder.name}/{first.parent.name}" if log_folder else first.name
    return Run(capture_of_traces(title, files), None, log_folder)

"""The places in a script at which a remedy's line would go."""

from typing import Any

from tfmem.capture.scripts import Spot
from tfmem.worker.script import source_code
from tfmem.worker.stack import users_frames

_MOST_SPOTS = 20


def spot_at(file: str, line: int, name: str) -> Spot:
    first, indent = source_code.statement_at(file, line)
    return Spot(file=file, line=first, indent=indent, name=name)


def add_spot(spots: list[Spot], spot: Spot) -> None:
    if spot not in spots and len(spots) < _MOST_SPOTS:
        spots.append(spot)


def name_of(model: Any) -> str:
    for frame in users_frames():
        for name, value in (frame.f_globals | frame.f_locals).items():
            if value is model and name != "self":
                return str(name)
    return "model"

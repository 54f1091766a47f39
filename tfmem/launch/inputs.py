"""What a script's run rested on, so that its result is used again only while that is the same."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterable
from pathlib import Path

from tfmem.simulator.file_shield import Look

# These differ between two commands that are typed into one shell.
_PASSING = ("_", "OLDPWD", "SHLVL", "COLUMNS", "LINES")


def surroundings() -> list[object]:
    variables = (each for each in os.environb.items() if os.fsdecode(each[0]) not in _PASSING)
    return [bytes(Path.cwd()), sorted(variables)]


def fingerprint(looks: Iterable[Look], unchanged_since: int | None = None) -> str | None:
    """It changes when any of these does. It is None if one has since a time, in nanoseconds."""
    digest = hashlib.sha256()
    for look in looks:
        path, changed = Path(os.fsdecode(look.path)), 0
        state: object
        try:
            facts = path.stat()
            if stat.S_ISREG(facts.st_mode):
                state, changed = (facts.st_ino, facts.st_size, facts.st_ctime_ns), facts.st_ctime_ns
            elif not stat.S_ISDIR(facts.st_mode):
                return None  # a pipe or a device may give anything
            elif look.is_listing:
                state, changed = sorted(each.name for each in path.iterdir()), facts.st_mtime_ns
            else:
                state = "a folder"
        except OSError as error:
            state = error.errno
        if unchanged_since is not None and changed >= unchanged_since:
            return None
        digest.update(ascii(state).encode())
    return digest.hexdigest()


def outside(looks: Iterable[Look], folders: Collection[str]) -> list[Look]:
    openings = tuple(map(os.fsencode, folders))
    return [each for each in looks if not each.path.startswith(openings)]

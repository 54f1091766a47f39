"""A script on the command line, with the flags that change it."""

from collections.abc import Mapping
from typing import Any

from tfmem.job.source import Changes, Script


def split(words: list[str], table: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Splits the words into tfmem's flags, and the script's name with its arguments."""
    index = 0
    while index < len(words) and words[index].startswith("-") and words[index] not in ("-m", "--"):
        name = words[index].lstrip("-").replace("-", "_")
        takes_next = name == "flagfile" or (name in table and table[name][0] is not bool)
        index += 2 if takes_next else 1
    skipped = words[index : index + 1] == ["--"]
    return words[:index], words[index + skipped :]


def script_of(line: list[str], values: Any, **more: Any) -> Script:
    from tfmem.job.scripts import make_script

    given = {name: values[name].value for name in Changes.__struct_fields__ if values[name].present}
    return make_script(line, given, **more)

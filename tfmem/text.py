"""Text from outside: reading it as people save it, and showing it harmlessly."""

import itertools
import re
from pathlib import Path

from tfmem.errors import UsageError
from tfmem.units import format_size

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_AROUND = re.compile(r"Graph execution error|Detected at node|Node: |\d+ root error|    |<stack")


def encoding_of(data: bytes) -> str:
    from charset_normalizer import from_bytes

    best = from_bytes(data, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    return best.encoding if best else "utf_8"


def without_ansi(text: str) -> str:
    from wcwidth import strip_sequences

    return strip_sequences(text)


def read_text(path: Path, what: str, limit: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise UsageError(f"{path} is over {format_size(limit)}, so it is not a {what}.")
    return data.decode(encoding_of(data), "replace").removeprefix("\ufeff")


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def first_line(text: object, most: int = 300) -> str:
    line = next((line.strip() for line in str(text).splitlines() if line.strip()), "")
    return line if len(line) <= most else line[: most - 3] + "..."


def tail(path: str, width: int) -> str:
    """The end of a path, which is the part that tells it from others."""
    return path if len(path) <= width else "..." + path[3 - width :]


def error_line(error: object) -> str:
    """The line of an error that says what went wrong. TensorFlow puts a stack around it."""
    message = str(getattr(error, "message", error))
    lines = [line for line in message.splitlines() if line.strip()]
    if lines and lines[0].endswith("in user code:"):  # AutoGraph's stack, and then the error
        raised = [line for line in lines if re.match(r"\s*\w+Error: ", line)]
        return first_line((raised or lines)[-1])
    before = list(itertools.takewhile(lambda line: not line.lstrip().startswith("[["), lines))
    if before and before != lines:  # a graph's node is named after the error, and its stack before
        stack = [place for place, line in enumerate(before) if line.lstrip().startswith('File "')]
        said = [line for line in before[max(stack, default=-1) + 1 :] if not _AROUND.match(line)]
        message = re.sub(r"^\s*\(\d+\) \w+:", "", (said or before[-1:])[0])
    return first_line(re.sub(r"\{\{function_node [^}]*\}\}", "", message))


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def join_words(words: list[str]) -> str:
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)

"""Usage: python -m tfmem.explain [FILE...] [--details] [--json]

Reads the log of a run that failed, from files or standard input, and gives the
cause, the evidence and what to do. It knows TensorFlow, JAX, PyTorch, fairseq
and Marian, and takes text, gzip and notebooks.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from tfmem.api.explain import Explanation
from tfmem.cli import command, flags
from tfmem.errors import UsageError


def _opened(paths: list[str]) -> Iterator[tuple[str, IO[bytes]]]:
    for path in paths or ["-"]:
        if path == "-":
            if sys.stdin is None:
                raise UsageError("Name a log, or pipe one in.")
            if sys.stdin.isatty():
                print("Paste the log, then press Ctrl-D on a new line.", file=sys.stderr)
            yield "standard input", sys.stdin.buffer
            continue
        try:
            with Path(path).open("rb") as file:
                yield path, file
        except OSError as error:
            raise UsageError(f"Cannot read the log {path}: {error.strerror}.") from None


def _explain(values: Any, paths: list[str]) -> int:
    from tfmem.logs.explanation import analyse

    explanation = Explanation(analyse(_opened(paths)))
    if values.json:
        command.print_json(explanation.to_dict())
    else:
        command.print_text(explanation.details() if values.details else str(explanation))
    return command.ANSWERED


def main(argv: Sequence[str] | None = None) -> int:
    table = {name: flags.OUTPUT[name] for name in ("json", "details")}
    return command.run_command(_explain, table, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main())

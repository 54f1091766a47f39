"""Usage: python -m tfmem.selfcheck [flags]

Runs a few workloads on this machine's GPU and on its simulated twin, and prints
the differences and the context's real size as Markdown, for a bug report. It
takes about 3 GiB of the card, under memory growth.
"""

import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tfmem.capture.workload import BACKENDS
from tfmem.cli import command, flags
from tfmem.errors import UsageError, require_choice
from tfmem.text import printable
from tfmem.version import JSON_FORMAT

_FLAGS = {
    "quick": (bool, False, "Run one small workload, which is enough to size the context."),
    "backend": (str, BACKENDS[0], "tensorflow, or jax or torch, which need no TensorFlow."),
    "save": (str, None, "Only read the card, and save the readings in this new file."),
    "readings": (str, None, "Take the card's figures from such a file, and run only the twin."),
}


def _selfcheck(values: Any, rest: list[str]) -> int:
    from tfmem.api.selfcheck import Reading, Selfcheck, load_readings, save_readings
    from tfmem.render.markdown import as_markdown
    from tfmem.render.progress import progress_on_stderr
    from tfmem.render.selfcheck_report import selfcheck_blocks, summarise

    command.refuse_arguments(rest)
    require_choice("backend", values.backend, BACKENDS)
    if values.save and (values.readings or not _is_free(Path(values.save))):
        raise UsageError(
            "Give --save a new file in a folder that you can write to, and no --readings."
        )
    pairs, saved = [], []
    try:
        with progress_on_stderr() as progress:
            check = Selfcheck(Path(values.output_dir), progress, values.timeout)
            readings: Iterable[Reading] = check.read_card(values.backend, values.quick)
            for reading in load_readings(Path(values.readings)) if values.readings else readings:
                if values.save:
                    saved.append(reading)
                    save_readings(saved, Path(values.save))
                else:
                    pairs.append(check.beside_twin(*reading))
    finally:
        if pairs and values.json:
            command.print_json(summarise(pairs))
        elif pairs:
            command.print_text(as_markdown(selfcheck_blocks(pairs)))
    if saved and values.json:
        command.print_json({"format": JSON_FORMAT, "readings": values.save})
    elif saved:
        line = f"tfmem selfcheck --readings={shlex.quote(values.save)}"
        command.print_text(
            f"Saved. To compare it with its twin, on any machine:\n  {printable(line)}\n"
        )
    return command.ANSWERED


def _is_free(path: Path) -> bool:
    return not os.path.lexists(path) and os.access(path.parent, os.W_OK)


def main(argv: Sequence[str] | None = None) -> int:
    table = _FLAGS | flags.RUNNING | {"json": flags.OUTPUT["json"]}
    return command.run_command(_selfcheck, table, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main())

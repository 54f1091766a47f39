"""Running a notebook's cells in turn, in IPython's own shell."""

import os
import re
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.inputtransformer2 import leading_empty_lines
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.text import SList
from traitlets.config import Config

from tfmem.job.source import CodeCell
from tfmem.worker.script.probes import Rewriter

_INSTALLERS = r"pip[\d.]*|pipx|uv|poetry|conda|mamba|micromamba|apt|apt-get|yum|dnf|apk|brew|npm"
_INSTALLS = re.compile(
    rf"(?<![\w-])(?:{_INSTALLERS})\s(?:.*\s)?(?:(?:un|re)?install|add|remove|update|upgrade|sync)\b"
    r"|setup\.py\s+(?:install|develop)|\bmake\s+install|\bdpkg\s+-i|\|\s*(?:sudo\s+)?(?:ba)?sh\b"
)
_SHELL_MAGICS = ("bash", "sh", "script", "system", "sx", "!")
_TIMING = re.compile(r"\A(\s*)%%time\b.*")  # which would run the cell under another name


class _Compiler(CachingCompiler):
    name = ""

    def get_code_name(self, *_: Any) -> str:
        return self.name

    def format_code_name(self, _: str) -> None:
        return None


class _Shell(InteractiveShell):
    skipped: list[str] | None = None  # where to list installing lines, if they are to be skipped

    def _skips(self, command: str) -> bool:
        if self.skipped is None or not _INSTALLS.search(command):
            return False
        self.skipped.append(f"`{' '.join(command.split())[:200]}` ({self.compile.name})")
        return True

    def system(self, command: str) -> None:
        if not self._skips(command):
            self.system_piped(command)

    def getoutput(self, command: str, split: bool = True, depth: int = 0) -> Any:
        return SList() if self._skips(command) else super().getoutput(command, split, depth + 1)

    def run_line_magic(self, name: str, line: str, _stack_depth: int = 1) -> Any:
        if re.fullmatch(_INSTALLERS, name) and self._skips(f"%{name} {line}"):
            return None
        return super().run_line_magic(name, line, _stack_depth + 1)

    def run_cell_magic(self, name: str, line: str, cell: str) -> Any:
        if name in _SHELL_MAGICS:
            commands = cell.replace("\\\n", " ").splitlines()
            cell = "".join(":\n" if self._skips(each) else f"{each}\n" for each in commands)
        return super().run_cell_magic(name, line, cell)

    def enable_gui(self, gui: str | None = None) -> None:
        """Lets `%matplotlib inline` pass, with no window to run."""

    def showtraceback(self, *_: Any, **__: Any) -> None:
        """Leaves the error to be raised as a script's is."""

    showsyntaxerror = showindentationerror = showtraceback


def run_notebook(
    path: Path,
    cells: tuple[CodeCell, ...],
    main: ModuleType,
    skipped: list[str] | None,
    with_probes: bool,
) -> None:
    """Runs it in its own folder, as Jupyter does. Cells are numbered among the code cells."""
    hook = sys.excepthook
    os.chdir(path.absolute().parent)
    sys.path.insert(0, str(Path.cwd()))
    config = Config({"HistoryManager": {"enabled": False}})
    profile = tempfile.TemporaryDirectory(prefix="tfmem-ipython-")
    shell = _Shell.instance(
        config=config, user_module=main, compiler_class=_Compiler, ipython_dir=profile.name
    )
    shell.skipped, shell.own_profile = skipped, profile
    shell.input_transformer_manager.cleanup_transforms.remove(leading_empty_lines)
    for number, cell in enumerate(cells, 1):
        if "skip-execution" in cell.tags:
            continue
        shell.compile.name, text = f"{path.name}, cell {number}", _TIMING.sub(r"\1", cell.text)
        shell.ast_transformers[:] = [Rewriter(shell.compile.name)] if with_probes else []
        # Blank lines at the top keep their numbers, but a cell's magic has to come first.
        result = shell.run_cell(text.lstrip() if text.lstrip().startswith("%%") else text)
        sys.excepthook = hook
        error = result.error_before_exec or result.error_in_exec
        if error and not (isinstance(error, Exception) and "raises-exception" in cell.tags):
            raise error

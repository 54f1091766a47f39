"""The script that a worker process runs."""

import importlib.machinery
import importlib.util
import json
import sys
from pathlib import Path


class Lender:
    """The last finder, which gives a user's environment what it lacks from tfmem's own."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        folder = self._folders.get(name)
        return importlib.machinery.PathFinder.find_spec(name, [folder]) if folder else None


if __name__ == "__main__":
    package = Path(__file__).parents[1]
    if Path(sys.path[0]) == Path(__file__).parent.resolve():
        del sys.path[0]  # Python puts a script's folder first, where it would shadow libraries
    if sys.argv[2:]:
        sys.meta_path.append(Lender(json.loads(sys.argv[2])))
    # Loaded by location: adding its parent folder to the path could shadow them too.
    spec = importlib.util.spec_from_file_location("tfmem", package / "__init__.py")
    assert spec and spec.loader
    sys.modules["tfmem"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tfmem"])

    from tfmem.worker.main import main

    __name__ = "tfmem.worker.boot"  # from here on, only a user's script is __main__
    # CPython maps and unmaps 16 KiB each time that the stack crosses a chunk of its frames, which
    # tracing does all the time. A frame of just over 1 MiB is given 2, and later ones use the rest.
    main.__code__ = main.__code__.replace(co_stacksize=2**17)
    main(Path(sys.argv[1]))

"""Runs ordinary Keras programs in turn. Usage: table.py keras|tf_keras GROUP [PROGRAM...]

Each prints how it ended: what it returned, or the type of its error. A program returns only what
does not rest on arithmetic, such as shapes and lengths, as the simulated card does none.
"""

import importlib
import json
import os
import sys
import tempfile
import traceback

from common import PROGRAMS

if __name__ == "__main__":
    name, group, *chosen = sys.argv[1:]
    keras = importlib.import_module(name)
    kind = "tf_keras" if name == "tf_keras" else keras.backend.backend()
    importlib.import_module(group)
    for program, kinds in PROGRAMS.items():
        if kind in kinds and program.__name__ in (chosen or [program.__name__]):
            os.chdir(tempfile.mkdtemp())
            try:
                ending = {"returned": program(keras)}
            except Exception as error:
                traceback.print_exc()
                ending = {"raised": type(error).__name__}
            # In one write, or a line of tfmem's progress could land in the middle of it.
            print(f"\nENDED {program.__name__} {json.dumps(ending)}\n", end="", flush=True)

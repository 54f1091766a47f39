"""Compiles the simulated card's driver and its file shield. The rest is in pyproject.toml."""

import os
import platform
from pathlib import Path

from setuptools import Extension, setup

STRICT = os.environ.get("TFMEM_STRICT_BUILD") == "1"


def library(name: str) -> Extension:
    """A plain shared library, built as an extension only so that setuptools ships it."""
    folder = Path("tfmem/simulator", name)
    return Extension(
        f"tfmem.simulator._{name}",
        sources=sorted(str(path) for path in folder.glob("*.c")),
        depends=sorted(str(path) for path in folder.glob("*.h")),
        extra_compile_args=["-std=gnu11", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"]
        + (["-fno-builtin"] if name == "shield" else [])  # it declares the C library's calls anew
        + (["-Werror"] if STRICT else []),
        # TensorFlow exports stubs of the same names, to which the driver's calls must not bind.
        extra_link_args=[
            "-pthread",
            "-Wl,-Bsymbolic",
            "-Wl,--enable-new-dtags,-rpath,$ORIGIN/pytorch",
        ],
        libraries=["dl"],
        py_limited_api=True,
        optional=not STRICT,  # without a compiler the install succeeds, and tfmem uses the CPU
    )


if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
    setup(
        ext_modules=[library("driver"), library("shield")],
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
else:
    setup()

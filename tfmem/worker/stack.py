"""Finding, on the Python stack, whose code has caused what is happening."""

import ctypes
import functools
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

_TFMEM = str(Path(__file__).parents[1])
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras", "tensorboard")
_BESIDE = ("keras_hub", "jax", "jaxlib", "jax_plugins", "torch", "torchvision")
_LIBRARIES = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    *(entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))),
    # A folder into which packages were installed, as by `pip install --target`.
    *(f"{entry}/" for entry in sys.path if entry and any(Path(entry).glob("*.dist-info"))),
    *(f"{entry}/{name}/" for entry in sys.path for name in (*_FRAMEWORKS, *_BESIDE)),
)
_GENERATED = "__autograph_generated"  # in the name of AutoGraph's copy of a function
_MOST_FILES = 500
_REFERENCES = 3  # to a frame's variables: its own, one in a name, and the count's
# Code that only hands a tensor's value on.
_TENSOR_PLUMBING = (
    *("tfmem.worker", "numpy", "keras.src.backend.common.variables"),
    *("tensorflow.python.framework.ops", "tensorflow.python.ops.resource_variable_ops"),
    *("tensorflow.python.distribute.values", "keras.src.backend.tensorflow.core"),
    *("jax._src.array", "jax._src.api", "jax._src.tree_util", "jax._src.numpy.array_methods"),
    *("torch._tensor", "torch._ops", "torch.utils._device", "torch.overrides", "torch.functional"),
    "torch._jit_internal",
)
_KERAS_PLUMBING = ("convert_to_numpy", "transform")  # of which the second is inside the first


class Caller(NamedTuple):
    file: str
    line: int
    module: str
    through: str  # the function that it called

    def __str__(self) -> str:
        return name_of_line(self.file, self.line)


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def calling_modules() -> Iterator[str]:
    """The modules of the frames that led here, innermost first."""
    return map(module_of, frames(sys._getframe(1)))


def is_framework(module: str) -> bool:
    return module.partition(".")[0] in _FRAMEWORKS


def is_users(file: str, module: str = "") -> bool:
    if module == "__main__":  # even where it is installed
        return True
    return not (file.startswith((*_LIBRARIES, "<frozen")) or module.partition(".")[0] == "tfmem")


def is_tfmems_file(file: str) -> bool:
    return file.startswith(_TFMEM)


@functools.cache
def is_users_file(file: str) -> bool:
    return is_users(file) and not is_tfmems_file(file) and _GENERATED not in file


def users_files() -> list[str]:
    """The script, its modules, and a notebook's cells in the order in which they ran."""
    loaded = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    files = dict.fromkeys(each for each in (*loaded, *linecache.cache) if isinstance(each, str))
    return list(filter(is_users_file, files))[:_MOST_FILES]


def _is_on_a_users_line(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return is_users(file, module_of(frame)) and _GENERATED not in file


def users_frames() -> Iterator[FrameType]:
    """The frames of the user's own code that led here, innermost first."""
    return filter(_is_on_a_users_line, frames(sys._getframe()))


@contextmanager
def variables_of(frame: FrameType) -> Iterator[Mapping[str, Any]]:
    """A frame's variables. Before Python 3.13 a function's are a copy, which would keep tensors."""
    variables = frame.f_locals
    is_own = sys.getrefcount(variables) <= _REFERENCES  # or the script has kept `locals()`
    try:
        yield variables
    finally:
        if is_own and frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict):
            variables.clear()


def set_variable(frame: FrameType, name: str, value: object) -> None:
    with variables_of(frame) as variables:
        variables[name] = value  # type: ignore[index]
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def name_of_line(file: str, line: int) -> str:
    return f"{Path(file).name}, line {line}"


def _is_plumbing(frame: FrameType) -> bool:
    module = module_of(frame)
    return module.startswith(_TENSOR_PLUMBING) or (
        module.startswith(("keras.src.ops.", "keras.src.backend."))
        and frame.f_code.co_name in _KERAS_PLUMBING
    )


def caller_beyond_tensors(start: FrameType, users: bool = False) -> Caller:
    """The nearest caller that is not plumbing, or with `users` the nearest of the user's own."""
    through = ""
    for frame in frames(start):
        file, module = frame.f_code.co_filename, module_of(frame)
        if _is_on_a_users_line(frame) if users else not _is_plumbing(frame):
            return Caller(file, frame.f_lineno, module, through)
        through = frame.f_code.co_name
    return Caller("TensorFlow", 0, "tensorflow", through)


def maker_of_variable() -> Literal["weights", "optimizer"]:
    """Whose the variable being made is. Both kinds of Keras keep optimizers in such a folder."""
    is_a_slot = any("keras.src.optimizers." in name for name in calling_modules())
    return "optimizer" if is_a_slot else "weights"

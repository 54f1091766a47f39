"""Has NumPy read an eager tensor through Python, where tfmem can see it.

`np.array(tensor)` uses the buffer protocol, which TensorFlow answers in C. Before Python 3.12 that
can be replaced only in the type's own table.
"""

import contextlib
import ctypes
from ctypes import PYFUNCTYPE, c_int, c_void_p, py_object, pythonapi
from typing import Any

import numpy as np
from tensorflow.python.framework import ops

from tfmem.errors import BugError

_AS_BUFFER = 20  # the place of `tp_as_buffer` among the words of a type
_GET_BUFFER, _WRITABLE, _REFUSED = 1, 1, -1  # a slot's number, a flag and a result of Python's

_GetBuffer = PYFUNCTYPE(c_int, py_object, c_void_p, c_int)
_get_buffer = _GetBuffer(("PyObject_GetBuffer", pythonapi))
_get_slot = PYFUNCTYPE(c_void_p, py_object, c_int)(("PyType_GetSlot", pythonapi))


def _lend(tensor: Any, view: int, flags: int) -> int:
    """No error can leave a callback. NumPy meets it when it then calls `__array__`."""
    with contextlib.suppress(BaseException):
        if not flags & _WRITABLE:
            return int(_get_buffer(np.asarray(tensor._numpy()), view, flags))
    return _REFUSED


def install() -> None:
    table = (c_void_p * (_AS_BUFFER + 1)).from_address(id(ops.EagerTensor))[_AS_BUFFER]
    slot = c_void_p.from_address(table) if table else None
    if not slot or slot.value != _get_slot(ops.EagerTensor, _GET_BUFFER):
        raise BugError("it cannot find how NumPy reads a tensor")
    callback = _GetBuffer(_lend)
    pythonapi.Py_IncRef(py_object(callback))  # as a tensor may be read while Python shuts down
    slot.value = ctypes.cast(callback, c_void_p).value

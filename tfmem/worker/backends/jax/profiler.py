"""The profiler inside JAX's CUDA plugin, which records the BFC allocator's events.

It is driven through the plugin's C interface (PJRT's profiler extension). JAX's own call always
starts CUPTI too, which takes memory on a card, and yields no trace at all where CUPTI fails.
"""

import ctypes
import socket
import time
from pathlib import Path

from google.protobuf.message import DecodeError

from tfmem.errors import BugError
from tfmem.traces.schemas import XSpace

_Words = ctypes.POINTER(ctypes.c_size_t)
_PROFILER_EXTENSION = 1
_CREATE, _DESTROY, _START, _STOP, _COLLECT = range(5, 10)  # places in its table of functions
# A ProfileOptions message: host_tracer_level 2, version 1, enable_hlo_proto.
_OPTIONS = bytes([2 << 3, 2, 5 << 3, 1, 7 << 3, 1])


def _find_functions() -> "ctypes._Pointer[ctypes.c_size_t]":
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    path = next((each[each.index("/") :] for each in lines if "xla_cuda_plugin" in each), None)
    if path is None:
        raise BugError("JAX's CUDA plugin is not where it was")
    plugin = ctypes.CDLL(path)
    plugin.GetPjrtApi.restype = _Words
    extension = ctypes.cast(plugin.GetPjrtApi()[1], _Words)
    while extension:  # each has its size, its type, the next, and then its own fields
        if extension[1] & 0xFFFFFFFF == _PROFILER_EXTENSION:
            return ctypes.cast(extension[3], _Words)
        extension = ctypes.cast(extension[2], _Words)
    raise BugError("JAX's CUDA plugin has no profiler")


class Profiler:
    def __init__(self) -> None:
        self._functions, self._marks = _find_functions(), list[tuple[str, int]]()
        options = ctypes.create_string_buffer(_OPTIONS)
        self._handle = self._call(_CREATE, ctypes.addressof(options), len(_OPTIONS), 0)[-1]
        self._call(_START, self._handle)

    def _call(self, place: int, *fields: int) -> list[int]:
        """Each takes one structure, which opens with its own size, and returns an error."""
        kind = ctypes.c_size_t * (len(fields) + 1)
        arguments = kind(ctypes.sizeof(kind), *fields)
        if ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(self._functions[place])(arguments):
            raise BugError("the profiler of JAX's CUDA plugin failed")
        return list(arguments)

    def mark(self, name: str) -> None:
        self._marks.append((name, time.time_ns()))

    def stop(self, path: Path | None) -> None:
        """Stops, and saves the trace with its marks if there is a path."""
        self._call(_STOP, self._handle)
        data = ctypes.string_at(*self._call(_COLLECT, self._handle, 0, 0)[-2:])
        self._call(_DESTROY, self._handle)
        if path is None:
            return
        try:
            XSpace.FromString(data)
        except DecodeError:  # the plugin gives one byte too many
            data = data[:-1]
        own = XSpace(hostnames=[socket.gethostname().encode()])
        plane = own.planes.add(name=b"tfmem")
        for number, (name, when) in enumerate(self._marks, 1):
            plane.event_metadata.add(key=number).value.name = name.encode()
            plane.lines.add(timestamp_ns=when).events.add(metadata_id=number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data + own.SerializeToString())  # messages that are joined are merged

"""Messages between a command and its worker, as lines in two files.

Files work on every platform, and leave the standard streams to a user's script. A worker's answers
are JSON, which its parent checks. Requests are pickled, as a worker may have nothing to check with.
"""

import functools
import io
import pickle
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from tfmem.structs import Struct, encode

TO_WORKER, FROM_WORKER = "to_worker.jsonl", "from_worker.jsonl"
POLL_SECONDS = 0.005


class _ByFieldName(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Struct):
            return NotImplemented
        fields = {name: getattr(value, name) for name in value.__struct_fields__}
        return functools.partial(type(value), **fields), ()


def _pickled(request: Struct) -> bytes:
    _ByFieldName(file := io.BytesIO(), protocol=5).dump(request)
    return file.getvalue().hex().encode()


def channel_to_worker(folder: Path, decode: Callable[[bytes], Any]) -> "Channel":
    return Channel(folder / FROM_WORKER, folder / TO_WORKER, _pickled, decode)


def channel_to_parent(folder: Path) -> "Channel":
    def decode(line: bytes) -> Any:
        return pickle.loads(bytes.fromhex(line.decode()))

    return Channel(folder / TO_WORKER, folder / FROM_WORKER, encode, decode)


class Channel:
    def __init__(
        self,
        incoming: Path,
        outgoing: Path,
        encode: Callable[[Struct], bytes],
        decode: Callable[[bytes], Any],
    ) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._encode, self._decode = encode, decode
        self._read = 0

    def send(self, message: Struct) -> None:
        with self._outgoing.open("ab") as file:
            file.write(self._encode(message) + b"\n")

    def poll(self) -> Any:
        """The next message, or None until the whole of one has come."""
        with self._incoming.open("rb") as file:
            file.seek(self._read)
            line = file.readline()
        if not line.endswith(b"\n"):
            return None
        self._read += len(line)
        return self._decode(line)

    def messages(self) -> Generator[Any, None, None]:
        """Waits for each message in turn, with the file kept open."""
        with self._incoming.open("rb", buffering=0) as file:
            while True:
                file.seek(self._read)
                line, ended, _ = file.readall().partition(b"\n")
                if ended:
                    self._read += len(line) + 1
                    yield self._decode(line)
                else:
                    time.sleep(4 * POLL_SECONDS)

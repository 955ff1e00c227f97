"""The script of a legacy subprocess, and the message format that it shares with its worker.

A legacy subprocess holds a framework whose Python is too old to run a worker. Usage:
`legacy_channel.py FILE CHANNEL_FD`. It must run on Python 3.6. Arrays travel as bytes, since an old
NumPy cannot unpickle a new NumPy's arrays.
"""

import ctypes
import json
import runpy
import socket
import sys
import time
import traceback
from typing import Any, Dict, List

import numpy as np

_ARRAY = "\0array"  # the key of the JSON object that stands in for an array


def send(channel: socket.socket, message: Any) -> None:
    """Send a message as JSON, followed by the bytes of each array in it."""
    arrays = []

    def describe(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(np.ascontiguousarray(value).reshape(-1))
        return {_ARRAY: [value.dtype.name, value.shape]}

    text = json.dumps(message, default=describe).encode()
    channel.sendall(len(text).to_bytes(8, "big") + text)
    for array in arrays:
        channel.sendall(array.view(np.uint8).data)


def receive(channel: socket.socket) -> Any:
    """Wait for a message from `send`. Raises `EOFError` if the other end has closed."""

    def take(count: int) -> Any:
        taken = np.empty(count, np.uint8)
        rest = taken.data
        while len(rest):
            got = channel.recv_into(rest)
            if not got:
                raise EOFError
            rest = rest[got:]
        return taken

    def restore(fields: Dict[str, Any]) -> Any:
        if _ARRAY not in fields:
            return fields
        dtype, shape = fields[_ARRAY]
        return take(np.dtype(dtype).itemsize * int(np.prod(shape))).view(dtype).reshape(shape)

    length = int.from_bytes(take(8).tobytes(), "big")
    return json.loads(take(length).tobytes().decode(), object_hook=restore)


class _LegacyServer:
    """Answers requests with a runner's `legacy.py`, which has `configure` and a class `Program`."""

    def __init__(self, file: str) -> None:
        self._file, self._module = file, {}  # type: str, Dict[str, Any]
        # What a request can call, by id: 0 is this server, and the others are programs.
        self.objects = {0: self}  # type: Dict[int, Any]

    def configure(self, **settings: Any) -> Any:
        self._module = self._module or runpy.run_path(self._file)
        described = {"python": sys.version.split()[0], "numpy": np.__version__}
        return dict(self._module["configure"](**settings), **described)

    def create(self, number: int, **arguments: Any) -> None:
        self.objects[number] = self._module["Program"](**arguments)

    def adjust_heap(self, settings: List[List[int]], trims: bool) -> None:
        """Apply the (parameter, value) pairs of `mallopt` that `worker.timing.heap` chose.

        With `trims`, also return freed memory to the system.
        """
        libc = ctypes.CDLL(None)
        for setting, value in settings:
            libc.mallopt(setting, value)
        if trims:
            libc.malloc_trim(0)

    def answer(self, request: Dict[str, Any]) -> Dict[str, Any]:
        # Free the programs that the worker no longer uses.
        for number in request["forgotten"]:
            self.objects.pop(number, None)
        try:
            method = getattr(self.objects[request["object"]], request["method"])
            began = time.perf_counter()
            value = method(**request["arguments"])
            return {"seconds": time.perf_counter() - began, "value": value}
        except Exception as error:
            traceback.print_exc()
            return {"error": f"{type(error).__name__}: {error}"}


def _serve(file: str, channel: socket.socket) -> None:
    server = _LegacyServer(file)
    while True:
        send(channel, server.answer(receive(channel)))


if __name__ == "__main__":
    del sys.path[0]  # so that this folder's modules do not shadow the framework's
    _serve(sys.argv[1], socket.socket(socket.AF_UNIX, fileno=int(sys.argv[2])))

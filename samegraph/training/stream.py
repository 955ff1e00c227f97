"""Sends batches through a pipe, from the loader to a backend's worker.

Each batch is its number of samples, then the samples' bytes, and then the labels as int64.
"""

import fcntl
import struct
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from io import BufferedReader
from pathlib import Path
from queue import Queue
from threading import Thread

import numpy as np

from samegraph.errors import Failure
from samegraph.graph.model import Array, TensorType

_COUNT = struct.Struct("<I")
_PIPE_BYTES = 2**20
_BATCHES_AHEAD = 2


def send(batches: Iterable[tuple[Array, Array]], pipes: Sequence[Path]) -> None:
    """Write the batches to the pipes, an equal part of every batch to each."""
    with ExitStack() as opened:
        files = [opened.enter_context(pipe.open("wb")) for pipe in pipes]
        for file in files:
            # Enlarge the pipe's buffer, which only Linux can do.
            with suppress(AttributeError, OSError):
                fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        for batch in batches:
            parts = zip(files, *(np.split(array, len(files)) for array in batch), strict=True)
            for file, samples, labels in parts:
                file.write(_COUNT.pack(len(labels)))
                file.writelines(np.ascontiguousarray(array).data for array in (samples, labels))
                file.flush()


class Receiver:
    """Prefetches batches from a pipe in a thread, so that a step waits only for a slow loader."""

    def __init__(self, pipe: Path, kind: TensorType) -> None:
        """Start reading. `kind` is the shape and dtype of a full batch of samples."""
        self._kind = kind
        self._ready: Queue[tuple[Array, Array, int] | None] = Queue(_BATCHES_AHEAD)
        Thread(target=self._read, args=(pipe.open("rb"),), daemon=True).start()

    def take(self) -> tuple[Array, Array, int]:
        """The next batch: (samples padded with zeros, labels without padding, CRC of both)."""
        if (batch := self._ready.get()) is None:
            raise Failure("the loader stopped")
        return batch

    def _read(self, file: BufferedReader) -> None:
        try:
            while len(header := file.read(_COUNT.size)) == _COUNT.size:
                (count,) = _COUNT.unpack(header)
                samples = np.zeros(self._kind.shape, self._kind.dtype)
                real, labels = samples[:count], np.empty(count, np.int64)
                if any(file.readinto(part.data.cast("B")) < part.nbytes for part in (real, labels)):
                    break
                self._ready.put((samples, labels, zlib.crc32(labels.data, zlib.crc32(real.data))))
        finally:
            file.close()
            self._ready.put(None)

"""Outputs that are pipes or terminals, such as /dev/stdout, rather than files."""

import sys
from pathlib import Path

from samegraph.errors import WriteFailure
from samegraph.files.cache import write_atomically

STANDARD_OUTPUT = tuple(map(Path, ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")))
_DESCRIPTORS = tuple(map(Path, ("/dev/fd", "/proc/self/fd")))


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe, terminal or descriptor, which can only be written in order."""
    is_descriptor = path in (*STANDARD_OUTPUT, Path("/dev/stderr")) or path.parent in _DESCRIPTORS
    return is_descriptor or path.is_fifo() or path.is_char_device()


def write_output(path: Path, text: str) -> None:
    """Replace a file atomically, or send the text down a stream."""
    if path in STANDARD_OUTPUT:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    elif is_stream(path):
        try:
            with path.open("ab") as stream:
                stream.write(text.encode())
        except OSError as error:
            raise WriteFailure(f"cannot write {path}: {error.strerror}") from error
    else:
        write_atomically(path, text)

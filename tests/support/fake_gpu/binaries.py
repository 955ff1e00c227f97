"""Reads what a CUDA library needs, and which GPUs it has code for."""

import mmap
import re
import struct
import subprocess
from collections import Counter

_FATBIN = b"\x50\xed\x55\xba\x01\x00\x10\x00"
_KINDS = {1: "ptx", 2: "machine code"}


def architectures(library):
    """By kind of code, the compute capabilities that a quarter of its modules have.

    Not all, since many hold kernels for the newest GPUs alone.
    """
    counts, modules = Counter(), 0
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        for found in re.finditer(re.escape(_FATBIN), content):
            place = found.end() + 8
            end = place + struct.unpack_from("<Q", content, found.end())[0]
            modules += 1
            while place < end:
                kind, _, header, size = struct.unpack_from("<HHIQ", content, place)
                (number,) = struct.unpack_from("<I", content, place + 28)
                counts[_KINDS.get(kind), divmod(number, 10)] += 1
                place += header + size
    common = [key for key, count in counts.items() if count >= modules / 4]
    return {name: {x for kind, x in common if kind == name} for name in _KINDS.values()}


def dependencies(library, variables):
    """By name, the file that the loader finds for each, or "not found"."""
    done = subprocess.run(
        ["ldd", library], env=variables, capture_output=True, text=True, check=True
    )
    return dict(re.findall(r"^\s*(\S+) => (not found|\S+)", done.stdout, re.M))

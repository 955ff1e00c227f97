"""A script that makes a conda-forge environment without conda: `conda.py PREFIX SPEC...`.

A spec after `--alone` is added without its dependencies, and is for x86-64 Linux.
"""

import asyncio
import os
import sys

from rattler import Gateway, VirtualPackage, install, solve

_CHANNELS = ["conda-forge"]


async def _create(prefix: str, *words: str) -> None:
    split = words.index("--alone") if "--alone" in words else len(words)
    records = await solve(_CHANNELS, words[:split], virtual_packages=VirtualPackage.detect())
    for spec in words[split + 1 :]:
        (found,) = await Gateway().query(_CHANNELS, ["linux-64"], [spec], recursive=False)
        if not found:
            sys.exit(f"conda-forge has no {spec}")
        records.append(found[0])
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_create(*sys.argv[1:]))
    # rattler's threads may still touch the interpreter, and would crash it as it shuts down.
    os._exit(0)

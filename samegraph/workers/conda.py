"""A script that makes a conda-forge environment without conda: `conda.py PREFIX SPEC...`.

A spec after `--alone` is added without its dependencies.
"""

import asyncio
import sys

from rattler import Gateway, Platform, VirtualPackage, install, solve

_CHANNELS = ["conda-forge"]


async def _create(prefix: str, *words: str) -> None:
    split = words.index("--alone") if "--alone" in words else len(words)
    records = await solve(_CHANNELS, words[:split], virtual_packages=VirtualPackage.detect())
    for spec in words[split + 1 :]:
        (found,) = await Gateway().query(_CHANNELS, [Platform.current()], [spec], recursive=False)
        if not found:
            sys.exit(f"conda-forge has no {spec} for {Platform.current()}")
        records.append(found[0])
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_create(*sys.argv[1:]))

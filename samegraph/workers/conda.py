"""A script that makes a conda-forge environment without conda: `conda.py PREFIX SPEC...`."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def _create(prefix: str, *specs: str) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_create(*sys.argv[1:]))

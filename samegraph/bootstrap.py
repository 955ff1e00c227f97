"""Lets a checkout run with nothing installed, by restarting in a `.venv` that it creates.

Standard library only, and as little of it as can be: this runs twice before every command.
`python -m samegraph.bootstrap EXTRA[,EXTRA] PYTHON_ARGUMENTS` serves the Makefile.
"""

import gc
import os
import re
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

from samegraph.environments.checkout import ROOT, USERS_PYTHON, VENV, VENV_PYTHON, installed_in_venv
from samegraph.errors import UsageError

# Missing these does not cause a restart in `.venv`: they only install frameworks, name a driver
# or save time.
_OPTIONAL = {"uv", "py-rattler", "pyyaml", "nvidia-ml-py", "ml_dtypes"}
# At the default of 700, garbage collection takes a seventh of the time of the imports.
_OBJECTS_PER_COLLECTION = 100_000


def launch_command(arguments: list[str]) -> int:
    """Run the command line, in `.venv` if this Python lacks a dependency."""
    uses_cluster = any(word.partition("=")[0] == "--cluster" for word in arguments)
    extras = ["cluster"] if uses_cluster else []
    try:
        _restart_if_needed(_requirements(*extras), [str(ROOT / "bench.py"), *arguments], arguments)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    from samegraph.cli.main import main

    return main(arguments)


def _requirements(*extras: str) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    optional = project["optional-dependencies"]
    return [*project["dependencies"], *(item for extra in extras for item in optional[extra])]


def _restart_if_needed(wanted: list[str], command: list[str], flags: list[str]) -> None:
    """Run `command` in `.venv` instead, unless this Python has the `wanted` packages.

    `flags` are the user's arguments, which may rule out setting `.venv` up.
    """
    is_ready = set(wanted) <= installed_in_venv()
    if is_ready and Path(sys.prefix).resolve() == VENV.resolve():
        return
    # msgspec is a dependency, so a Python without it must restart. If `.venv` is ready too, skip
    # the slow check of versions.
    if not (is_ready and find_spec("msgspec") is None):
        missing = _unmet(wanted)
        if not missing:
            return
        if not is_ready:
            from samegraph.environments.venv_setup import set_up

            set_up(wanted, missing, flags)
    # Remember the Python that the user started, so that its frameworks are still benchmarked.
    os.environ.setdefault(USERS_PYTHON, sys.executable)
    os.execv(VENV_PYTHON, [str(VENV_PYTHON), *command])


def _unmet(wanted: list[str]) -> list[str]:
    """Those of the `name>=version` and `name==version` requirements that this Python lacks."""
    from importlib import metadata

    missing = []
    for requirement in wanted:
        name, relation, version = re.split("(>=|==|!=)", requirement)
        if name in _OPTIONAL:
            continue
        try:
            have, need = _release(metadata.version(name)), _release(version)
        except metadata.PackageNotFoundError:
            missing.append(name)
            continue
        if have < need or (relation == "==" and have != need):
            missing.append(requirement)
    return missing


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _launch_tool(extras: str, *arguments: str) -> None:
    _restart_if_needed(_requirements(*filter(None, extras.split(","))), [*arguments], [])
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    try:
        _launch_tool(*sys.argv[1:])
    except UsageError as error:
        sys.exit(f"error: {error}")

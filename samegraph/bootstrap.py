"""Lets a checkout run with nothing installed, by moving into a `.venv` that it makes.

Standard library only, and as little of it as can be: this runs twice before every command.
`python -m samegraph.bootstrap EXTRA[,EXTRA] MODULE ...` serves the Makefile.
"""

import os
import re
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

from samegraph.errors import UsageError
from samegraph.files.ownership import is_own

USERS_PYTHON = "SAMEGRAPH_USERS_PYTHON"
ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
if os.path.lexists(VENV) and not is_own(VENV):  # the user's own is never changed
    VENV = ROOT / ".venv-samegraph"
VENV_PYTHON = VENV / "bin" / "python"
VENV_RECORD = VENV / "requirements.txt"
# Only needed to install frameworks or to name a driver: not worth leaving the user's Python for.
_DISPENSABLE = {"uv", "py-rattler", "pyyaml", "nvidia-ml-py"}


def launch_command(arguments: list[str]) -> int:
    extras = ["cluster"] * any(word.partition("=")[0] == "--cluster" for word in arguments)
    try:
        _move_if_lacking(_requirements(*extras), [str(ROOT / "bench.py"), *arguments], arguments)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    from samegraph.cli.main import main

    return main(arguments)


def users_python() -> str:
    """The Python that the user started, before any move into `.venv`."""
    return os.environ.get(USERS_PYTHON) or sys.executable


def installed_in_venv() -> set[str]:
    is_there = VENV_RECORD.exists() and VENV_PYTHON.exists()
    return set(VENV_RECORD.read_text().split()) if is_there else set()


def _requirements(*extras: str) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    optional = project["optional-dependencies"]
    return [*project["dependencies"], *(item for extra in extras for item in optional[extra])]


def _move_if_lacking(wanted: list[str], command: list[str], flags: list[str]) -> None:
    """Returns only if this Python will do."""
    is_ready = set(wanted) <= installed_in_venv()
    if is_ready and Path(sys.prefix).resolve() == VENV.resolve():
        return
    # Most Pythons lack this one, and asking is much quicker than reading every version.
    if not (is_ready and find_spec("argparse_dataclass") is None):
        missing = _unmet(wanted)
        if not missing:
            return
        if not is_ready:
            from samegraph.environments.venv_setup import set_up

            set_up(wanted, missing, flags)
    # Frameworks in the Python that the user started are still the ones to benchmark.
    os.environ.setdefault(USERS_PYTHON, sys.executable)
    os.execv(VENV_PYTHON, [str(VENV_PYTHON), *command])


def _unmet(wanted: list[str]) -> list[str]:
    """Those of the `name>=version` and `name==version` requirements that this Python lacks."""
    from importlib import metadata

    missing = []
    for requirement in wanted:
        name, relation, version = re.split("(>=|==)", requirement)
        if name in _DISPENSABLE:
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


def _launch_tool(extras: str, *module_and_arguments: str) -> None:
    wanted = _requirements(*filter(None, extras.split(",")))
    _move_if_lacking(wanted, ["-m", *module_and_arguments], [])
    os.execv(sys.executable, [sys.executable, "-m", *module_and_arguments])


if __name__ == "__main__":
    try:
        _launch_tool(*sys.argv[1:])
    except UsageError as refusal:
        sys.exit(f"error: {refusal}")

"""Lets a checkout run with nothing installed, by moving into a `.venv` that it makes.

Standard library only. `python -m samegraph.bootstrap EXTRA MODULE ...` serves the Makefile.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from samegraph.cache import locked
from samegraph.devices import find_device
from samegraph.errors import UsageError
from samegraph.workers.lifeline import tied_process

USERS_PYTHON = "SAMEGRAPH_USERS_PYTHON"
_ROOT = Path(__file__).resolve().parent.parent
_VENV = _ROOT / ".venv"
_PYTHON = _VENV / "bin" / "python"
# Only needed to install frameworks or to name a driver: not worth leaving the user's Python for.
_DISPENSABLE = {"uv", "py-rattler", "nvidia-ml-py"}


def launch_command(arguments: list[str]) -> int:
    try:
        wanted = requirements()
        if missing := unmet(wanted):
            _refuse_early(arguments, missing)
            _continue_in_venv(wanted, missing, [str(_ROOT / "bench.py"), *arguments])
        from samegraph.cli.main import main
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return main(arguments)


def users_python() -> str:
    """The Python that the user started, before any move into `.venv`."""
    return os.environ.get(USERS_PYTHON) or sys.executable


def requirements(*extras: str) -> list[str]:
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    optional = project["optional-dependencies"]
    return [*project["dependencies"], *(item for extra in extras for item in optional[extra])]


def unmet(wanted: list[str]) -> list[str]:
    """Those of the `name>=version` and `name==version` requirements that this Python lacks."""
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


def _refuse_early(arguments: list[str], missing: list[str]) -> None:
    """Spare the user an install when the command is bound to be refused."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device", nargs="?")
    known, others = parser.parse_known_args(arguments)
    if _venv_has(requirements()):
        return
    if known.device:
        find_device(known.device)
    if "--no-install" in others:
        raise UsageError(f"this Python lacks {', '.join(missing)}, and --no-install was given")


def _installed_in_venv() -> set[str]:
    record = _VENV / "requirements.txt"
    return set(record.read_text().split()) if record.exists() and _PYTHON.exists() else set()


def _venv_has(wanted: list[str]) -> bool:
    return set(wanted) <= _installed_in_venv()


def _continue_in_venv(wanted: list[str], missing: list[str], arguments: list[str]) -> NoReturn:
    if Path(sys.prefix).resolve() == _VENV.resolve() and _venv_has(wanted):
        raise UsageError(f"{_VENV} lacks {', '.join(missing)}; delete it and run again")
    if not _venv_has(wanted):
        print(f"This Python lacks {', '.join(missing)}: setting up {_VENV}", file=sys.stderr)
        try:
            with locked(_ROOT / ".venv.lock"):
                if not _venv_has(wanted):
                    _install(wanted)
        except OSError as error:
            raise UsageError(f"cannot set up {_VENV}: {error}") from error
    # Frameworks in the Python that the user started are still the ones to benchmark.
    os.environ.setdefault(USERS_PYTHON, sys.executable)
    os.execv(_PYTHON, [str(_PYTHON), *arguments])


def _install(wanted: list[str]) -> None:
    unfinished = _VENV / "unfinished"
    installed = _installed_in_venv()
    # A kill can leave half a package that pip takes for a whole one.
    if unfinished.exists():
        shutil.rmtree(_VENV)
        installed = set()
    _VENV.mkdir(exist_ok=True)
    unfinished.touch()
    (_VENV / "requirements.txt").unlink(missing_ok=True)
    if not _PYTHON.exists():
        _run([sys.executable, "-m", "venv", "--without-pip", str(_VENV)])
    _run([*_installer(), "--quiet", *wanted])
    unfinished.unlink()
    (_VENV / "requirements.txt").write_text("\n".join(sorted(installed | set(wanted))) + "\n")


def _installer() -> list[str]:
    """Debian's Python comes without ensurepip, so take whichever installer there is."""
    if _succeeds([str(_PYTHON), "-m", "ensurepip"]):
        return [str(_PYTHON), "-m", "pip", "install", "--disable-pip-version-check"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", str(_PYTHON)]
    if _succeeds([sys.executable, "-m", "pip", "--version"]):
        return [sys.executable, "-m", "pip", "--python", str(_PYTHON), "install"]
    raise UsageError("this Python has no pip; on Debian or Ubuntu, `apt install python3-venv`")


def _succeeds(command: list[str]) -> bool:
    with tied_process(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        return process.wait() == 0


def _run(command: list[str]) -> None:
    with tied_process(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        output, _ = process.communicate()
    if process.returncode:
        sys.stderr.buffer.write(output)
        raise UsageError(f"could not set up {_VENV}; the installer's output is above")


def _launch_tool(extra: str, *module_and_arguments: str) -> NoReturn:
    wanted = requirements(extra)
    if missing := unmet(wanted):
        _continue_in_venv(wanted, missing, ["-m", *module_and_arguments])
    os.execv(sys.executable, [sys.executable, "-m", *module_and_arguments])


if __name__ == "__main__":
    try:
        _launch_tool(*sys.argv[1:])
    except UsageError as refusal:
        sys.exit(f"error: {refusal}")

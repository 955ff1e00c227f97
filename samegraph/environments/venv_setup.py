"""Makes a checkout's `.venv`. Standard library only."""

import argparse
import shutil
import subprocess
import sys

from samegraph.environments.checkout import ROOT, VENV, VENV_PYTHON, VENV_RECORD, installed_in_venv
from samegraph.environments.pip_settings import uv_flags, uv_variables
from samegraph.errors import UsageError
from samegraph.files.cache import locked
from samegraph.files.ownership import is_own, make_own
from samegraph.privacy import without_credentials
from samegraph.system.devices import find_device
from samegraph.system.process_guard import guarded_process


def set_up(wanted: list[str], missing: list[str], flags: list[str]) -> None:
    """Install the `wanted` requirements into `.venv`, unless the command's `flags` rule it out."""
    _refuse_early(flags, missing)
    print(f"This Python lacks {', '.join(missing)}: setting up {VENV}", file=sys.stderr)
    try:
        with locked(ROOT / ".venv.lock"):
            if not set(wanted) <= installed_in_venv():
                _install(wanted)
    except OSError as error:
        raise UsageError(f"cannot set up {VENV}: {error}") from error


def _refuse_early(arguments: list[str], missing: list[str]) -> None:
    """Spare the user an install when the command is bound to be refused."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device", nargs="?")
    known, others = parser.parse_known_args(arguments)
    uses_cluster = any(word.startswith("--cluster") for word in others)
    is_for_elsewhere = uses_cluster or arguments[:1] == ["install"]
    if known.device and not is_for_elsewhere:
        find_device(known.device.partition(",")[0])
    if "--no-install" in others:
        raise UsageError(f"this Python lacks {', '.join(missing)}, and --no-install was given")


def _install(wanted: list[str]) -> None:
    unfinished = VENV / "unfinished"
    installed = installed_in_venv()
    # A kill can leave half a package that pip takes for a whole one.
    if unfinished.exists() and is_own(VENV):
        shutil.rmtree(VENV)
        installed = set()
    make_own(VENV)
    unfinished.touch()
    VENV_RECORD.unlink(missing_ok=True)
    if not VENV_PYTHON.exists():
        _run([sys.executable, "-m", "venv", "--without-pip", str(VENV)])
    _run([*_installer(), "--quiet", *wanted])
    unfinished.unlink()
    VENV_RECORD.write_text("\n".join(sorted(installed | set(wanted))) + "\n")


def _installer() -> list[str]:
    """Debian's Python comes without ensurepip, so take whichever installer there is."""
    if _succeeds([str(VENV_PYTHON), "-m", "ensurepip"]):
        return [str(VENV_PYTHON), "-m", "pip", "install", "--disable-pip-version-check"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", str(VENV_PYTHON), *uv_flags()]
    if _succeeds([sys.executable, "-m", "pip", "--version"]):
        return [sys.executable, "-m", "pip", "--python", str(VENV_PYTHON), "install"]
    raise UsageError("this Python has no pip; on Debian or Ubuntu, `apt install python3-venv`")


def _succeeds(command: list[str]) -> bool:
    with guarded_process(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        return process.wait() == 0


def _run(command: list[str]) -> None:
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with guarded_process(command, env=uv_variables(), **streams) as process:
        output, _ = process.communicate()
    if process.returncode:
        sys.stderr.write(without_credentials(output.decode(errors="replace")))
        raise UsageError(f"could not set up {VENV}; the installer's output is above")

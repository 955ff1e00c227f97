"""Makes a checkout's `.venv`. Standard library only."""

import argparse
import shutil
import sys

from samegraph.environments.checkout import ROOT, VENV, VENV_PYTHON, VENV_RECORD, installed_in_venv
from samegraph.environments.pip_settings import uv_flags, uv_variables
from samegraph.errors import UsageError
from samegraph.files.cache import locked
from samegraph.files.ownership import is_own, make_own
from samegraph.privacy import without_credentials
from samegraph.system.devices import find_device
from samegraph.system.process_guard import run_guarded

_PACKAGES = ("samegraph", "converters", "runners", "zoo", "data")


def set_up(wanted: list[str], missing: list[str], flags: list[str]) -> None:
    """Install the `wanted` requirements into `.venv`, unless the command's `flags` rule it out.

    `missing` lists those that the running Python lacks, and is used only in messages.
    """
    _refuse_early(flags, missing)
    print(f"This Python lacks {', '.join(missing)}: setting up {VENV}", file=sys.stderr)
    try:
        with locked(ROOT / ".venv.lock"):
            if not set(wanted) <= installed_in_venv():
                _install(wanted)
    except OSError as error:
        raise UsageError(f"cannot set up {VENV}: {error}") from error


def _refuse_early(arguments: list[str], missing: list[str]) -> None:
    """Raise `UsageError` before installing anything, if the command would be refused anyway."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device", nargs="?")
    known, others = parser.parse_known_args(arguments)
    uses_cluster = any(word.startswith("--cluster") for word in others)
    # A cluster run, or an install, may name a device that only another machine has.
    is_for_elsewhere = uses_cluster or arguments[:1] == ["install"]
    if known.device and not is_for_elsewhere:
        find_device(known.device.partition(",")[0])  # raises if this machine lacks the device
    if "--no-install" in others:
        raise UsageError(f"this Python lacks {', '.join(missing)}, and --no-install was given")


def _install(wanted: list[str]) -> None:
    unfinished = VENV / "unfinished"
    installed = installed_in_venv()
    # Start afresh after a killed setup, which can leave half a package that pip takes as complete.
    if unfinished.exists() and is_own(VENV):
        shutil.rmtree(VENV)
        installed = set()
    make_own(VENV)
    unfinished.touch()
    VENV_RECORD.unlink(missing_ok=True)
    if not VENV_PYTHON.exists():
        _run([sys.executable, "-m", "venv", "--without-pip", str(VENV)])
    _run([*_installer(), "--quiet", *wanted])
    # Compile samegraph as an install would. Under PYTHONDONTWRITEBYTECODE, every worker would.
    run_guarded([str(VENV_PYTHON), "-m", "compileall", "-q", *_PACKAGES], cwd=ROOT)
    unfinished.unlink()
    VENV_RECORD.write_text("\n".join(sorted(installed | set(wanted))) + "\n")


def _installer() -> list[str]:
    """The install command of whichever installer there is. Debian's Python lacks ensurepip."""
    if _succeeds([str(VENV_PYTHON), "-m", "ensurepip"]):
        return [str(VENV_PYTHON), "-m", "pip", "install", "--disable-pip-version-check"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", str(VENV_PYTHON), *uv_flags()]
    if _succeeds([sys.executable, "-m", "pip", "--version"]):
        return [sys.executable, "-m", "pip", "--python", str(VENV_PYTHON), "install"]
    raise UsageError("this Python has no pip; on Debian or Ubuntu, `apt install python3-venv`")


def _succeeds(command: list[str]) -> bool:
    return run_guarded(command)[0] == 0


def _run(command: list[str]) -> None:
    code, output = run_guarded(command, env=uv_variables())
    if code:
        sys.stderr.write(without_credentials(output))
        raise UsageError(f"could not set up {VENV}; the installer's output is above")

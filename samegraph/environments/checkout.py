"""Where a checkout and its `.venv` are, and which Python the user started."""

import os
import sys
from pathlib import Path

from samegraph.files.ownership import is_own

USERS_PYTHON = "SAMEGRAPH_USERS_PYTHON"
"""The environment variable that keeps the user's Python across the restart in `.venv`."""
ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / ".venv"
# If `.venv` is the user's own, leave it alone and use another folder.
if os.path.lexists(VENV) and not is_own(VENV):
    VENV = ROOT / ".venv-samegraph"
VENV_PYTHON = VENV / "bin" / "python"
VENV_RECORD = VENV / "requirements.txt"
"""Lists what is installed in `.venv`. It exists only after a setup has finished."""


def users_python() -> str:
    """The Python that the user started, even if samegraph has since restarted itself in `.venv`."""
    return os.environ.get(USERS_PYTHON) or sys.executable


def installed_in_venv() -> set[str]:
    """The requirements that a finished setup has put into `.venv`."""
    is_there = VENV_RECORD.exists() and VENV_PYTHON.exists()
    return set(VENV_RECORD.read_text().split()) if is_there else set()

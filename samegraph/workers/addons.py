"""Packages that a worker needs beside its framework, kept outside its Python."""

import shutil
import subprocess
from pathlib import Path

from samegraph.cache import cache_folder, fingerprint, locked
from samegraph.errors import Unavailable
from samegraph.progress import Progress
from samegraph.workers.environments import find_uv
from samegraph.workers.lifeline import tied_process

LOADGEN = "mlcommons-loadgen==6.0.17"


def addon_folder(pin: str, python: str, build: str, may_install: bool, progress: Progress) -> Path:
    """For the worker's import path. Pythons of one `build` share it."""
    name, parent = pin.partition("=")[0], cache_folder("environments")
    folder = parent / f"{name}-{fingerprint(pin, build)}"
    if not (folder.exists() or may_install):
        raise Unavailable(f"{name} is not installed; run without --no-install")
    with locked(parent / f"{folder.name}.lock"):
        if not folder.exists():
            progress.step(f"Installing {name} (once)")
            draft = folder.with_suffix(".partial")
            shutil.rmtree(draft, ignore_errors=True)
            command = [find_uv(), "pip", "install", "--python", python, "--no-deps", pin]
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            with tied_process([*command, "--target", str(draft)], cwd=parent, **streams) as uv:
                output = uv.communicate()[0].decode(errors="replace")
            if uv.returncode:
                raise Unavailable(f"could not install {name}: {' '.join(output.split())[-300:]}")
            draft.rename(folder)
    return folder

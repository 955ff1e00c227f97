"""Installs add-ons: packages that a worker needs beside its framework, kept outside its Python."""

import shutil
from pathlib import Path

from samegraph.environments.cached import claimed, find_uv, installers_failure
from samegraph.environments.pip_settings import uv_flags, uv_variables
from samegraph.errors import Unavailable
from samegraph.files.cache import environments_root, fingerprint
from samegraph.files.ownership import make_own
from samegraph.progress import Progress
from samegraph.system.process_guard import run_guarded

# Each add-on is a module's name, and the pin that installs it. LOADGEN is MLPerf's load generator,
# and CRC32C is for the data loader, when it reads record files.
LOADGEN = "mlperf_loadgen", "mlcommons-loadgen==6.0.17"
CRC32C = "google_crc32c", "google-crc32c==1.9.1"
# For `export --to`, which stores the weights of PyTorch and JAX in this format.
SAFETENSORS = "safetensors", "safetensors==0.8.0"


def addon_folder(pin: str, python: str, build: str, may_install: bool, progress: Progress) -> Path:
    """The folder of an add-on, installed first if need be.

    `build` is the ABI tag of the interpreter `python`. All Pythons with that tag share the folder.
    """
    name = pin.partition("=")[0]
    folder = environments_root() / f"{name}-{fingerprint(pin, build)}"
    if folder.exists():
        return folder
    if not may_install:
        raise Unavailable(f"{name} is not installed; run without --no-install")
    with claimed(folder):
        if not folder.exists():  # another run may have installed it while we waited
            progress.step(f"Installing {name} (once)")
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            make_own(partial)
            command = [find_uv(), "pip", "install", "--python", python, "--no-deps", pin]
            command += [*uv_flags(), "--target", str(partial)]
            code, output = run_guarded(command, env=uv_variables(), cwd=folder.parent)
            if code:
                raise Unavailable(f"could not install {name}: {installers_failure(code, output)}")
            partial.rename(folder)
    return folder

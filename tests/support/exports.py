"""Runs `exported_user.py` on exported models."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from samegraph.backends.registry import find_backend
from samegraph.config.export_formats import EXPORT_FORMATS
from samegraph.environments.addons import SAFETENSORS, addon_folder
from samegraph.environments.cached import Environment
from samegraph.progress import Progress

_ABI_TAG = "import sysconfig; print(sysconfig.get_config_var('SOABI'))"


def run_in(to, *arguments, cwd=None):
    """Run the framework's own Python, isolated from this checkout."""
    return subprocess.run(
        [python_of(to), "-I", *map(str, arguments)], cwd=cwd, capture_output=True, text=True
    )


def python_of(to):
    recipe = find_backend(EXPORT_FORMATS[to].backend).runners["infer"].framework.recipes["cpu"]
    return str(Environment(recipe).python)


def import_paths(to):
    """The folder with safetensors for JAX, whose environment lacks it."""
    if to != "jax":
        return []
    tag = run_in(to, "-c", _ABI_TAG).stdout.strip()
    return [addon_folder(SAFETENSORS[1], python_of(to), tag, True, Progress())]


def used(to, folder, inputs):
    """The model's outputs, the loss of its README's training step, and its outputs after that."""
    with tempfile.TemporaryDirectory() as scratch:
        given, results = Path(scratch, "inputs.npz"), Path(scratch, "results.npz")
        np.savez(given, *inputs)
        script = Path(__file__).with_name("exported_user.py")
        finished = run_in(to, script, folder, given, results, *import_paths(to))
        assert finished.returncode == 0, finished.stderr[-3000:]
        with np.load(results) as arrays:
            before, after = ([arrays[x] for x in arrays if k in x] for k in ("before", "after"))
            return before, arrays["loss"].item(), after

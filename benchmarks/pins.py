"""Whether every recipe resolves to wheels, the GPU ones too, on its oldest and newest Python."""

import os
import subprocess
import sys

from samegraph.workers.backends import BACKENDS
from samegraph.workers.environments import find_uv
from samegraph.workers.frameworks import Recipe

_OLDEST_PYTHON = 11


def _resolves(recipe: Recipe, device: str, minor: int) -> bool:
    platform = "aarch64-apple-darwin" if device == "mps" else "x86_64-manylinux_2_31"
    target = ["--python-platform", platform, "--python-version", f"3.{minor}"]
    done = subprocess.run(
        [find_uv(), "pip", "compile", "-", "--only-binary=:all:", "--no-python-downloads", *target],
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
        input="\n".join(recipe.packages),
        capture_output=True,
        text=True,
    )
    outcome = " ".join(done.stderr.split()) if done.returncode else "resolves"
    print(f"| {recipe.name} | {device} | 3.{minor} | {outcome} |", flush=True)
    return done.returncode == 0


def main() -> int:
    outcomes = [
        _resolves(recipe, device, minor)
        for backend in BACKENDS.values()
        for framework, _ in backend.modes_by_framework()
        for device, recipe in framework.recipes.items()
        for minor in sorted({_OLDEST_PYTHON, recipe.newest_python})
    ]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Whether every recipe resolves to wheels, the GPU ones too, on its oldest and newest Python."""

import os
import subprocess
import sys
from collections.abc import Sequence

from samegraph.workers.backends import BACKENDS
from samegraph.workers.environments import find_uv
from samegraph.workers.frameworks import Recipe
from samegraph.workers.registry import find_backend
from samegraph.workers.releases import SERIES

_OLDEST_PYTHON = 11


def _complaint(packages: Sequence[str], device: str, minor: int, *flags: str) -> str:
    platform = "aarch64-apple-darwin" if device == "mps" else "x86_64-manylinux_2_31"
    target = ["--python-platform", platform, "--python-version", f"3.{minor}"]
    done = subprocess.run(
        [find_uv(), "pip", "compile", "-", "--no-python-downloads", *flags, *target],
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
        input="\n".join(packages),
        capture_output=True,
        text=True,
    )
    return (" ".join(done.stderr.split()) or "uv failed") if done.returncode else ""


def _resolves(recipe: Recipe, device: str, minor: int) -> bool:
    wheels = [package for package in recipe.packages if package not in recipe.stubs]
    complaint, outcome = _complaint(wheels, device, minor, "--only-binary=:all:"), "resolves"
    if recipe.stubs and not complaint:  # to learn what a stub needs, it would have to be run
        complaint = _complaint(recipe.stubs, device, minor, "--no-deps", "--no-build-isolation")
        outcome += f"; {', '.join(recipe.stubs)} exists, but its wheel was not fetched"
    print(f"| {recipe.name} | {device} | 3.{minor} | {complaint or outcome} |", flush=True)
    return not complaint


def main() -> int:
    oldest = [find_backend(f"{name}@{series.oldest}") for name, series in SERIES.items()]
    recipes = dict.fromkeys(
        (recipe, device)
        for backend in (*BACKENDS.values(), *oldest)
        for framework, _ in backend.modes_by_framework()
        for device, recipe in framework.recipes.items()
        if not recipe.has_own_python  # those are conda-forge's, and the tests install them
    )
    outcomes = [
        _resolves(recipe, device, minor)
        for recipe, device in recipes
        for minor in sorted({_OLDEST_PYTHON, recipe.newest_python})
    ]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())

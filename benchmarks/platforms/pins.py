"""Whether every recipe resolves to wheels, on its platforms and its oldest and newest Python."""

import os
import subprocess
import sys
from collections.abc import Sequence

from samegraph.backends.catalogue import BACKENDS, SERIES
from samegraph.backends.registry import find_backend
from samegraph.environments.cached import find_uv
from samegraph.environments.recipes import Recipe

_OLDEST_PYTHON = 11
_PLATFORMS = {
    "linux x86_64": "x86_64-manylinux_2_31",
    "linux aarch64": "aarch64-manylinux_2_39",
    "darwin arm64": "aarch64-apple-darwin",
}


def _complaint(packages: Sequence[str], platform: str, minor: int, *flags: str) -> str:
    target = ["--python-platform", _PLATFORMS[platform], "--python-version", f"3.{minor}"]
    done = subprocess.run(
        [find_uv(), "pip", "compile", "-", "--no-python-downloads", *flags, *target],
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
        input="\n".join(packages),
        capture_output=True,
        text=True,
    )
    return (" ".join(done.stderr.split()) or "uv failed") if done.returncode else ""


def _resolves(recipe: Recipe, platform: str, minor: int) -> bool:
    wheels = [package for package in recipe.packages if package not in recipe.stubs]
    complaint, outcome = _complaint(wheels, platform, minor, "--only-binary=:all:"), "resolves"
    if recipe.stubs and not complaint:  # to learn what a stub needs, it would have to be run
        complaint = _complaint(recipe.stubs, platform, minor, "--no-deps", "--no-build-isolation")
        outcome += f"; {', '.join(recipe.stubs)} exists, but its wheel was not fetched"
    print(f"| {recipe.name} | {platform} | 3.{minor} | {complaint or outcome} |", flush=True)
    return not complaint


def main() -> int:
    oldest = [find_backend(f"{name}@{series.oldest}") for name, series in SERIES.items()]
    recipes = dict.fromkeys(
        recipe
        for backend in (*BACKENDS.values(), *oldest)
        for framework, _ in backend.modes_by_framework()
        for recipe in framework.all_recipes
        if not recipe.has_own_python  # those are conda-forge's, and the tests install them
    )
    outcomes = [
        _resolves(recipe, platform, minor)
        for recipe in recipes
        # Which platforms an older release was built for is not known.
        for platform in (recipe.platforms[:1] if "@" in recipe.name else recipe.platforms)
        for minor in sorted({_OLDEST_PYTHON, recipe.newest_python})
    ]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Chooses among a framework's builds by the platform, the driver and the GPU."""

import platform
import sys

from samegraph.environments.recipes import Framework, Recipe
from samegraph.errors import Unsupported
from samegraph.system.devices import Device


def recipes_for(framework: Framework, device: Device) -> list[Recipe]:
    """The recipes that run on the device, the newest first. Raises `Unsupported` if none does."""
    recipes = framework.recipes_on(device.kind)
    obstacles = [_obstacle(recipe, device) for recipe in recipes]
    if all(obstacles):
        # Give one reason per release: that of its last recipe, which asks least of the machine.
        by_release = {x.title: str(reason) for x, reason in zip(recipes, obstacles, strict=True)}
        advice = f"give a build of your own with --python {framework.name}=PATH"
        raise Unsupported("; ".join([*by_release.values(), advice]))
    return [recipe for recipe, obstacle in zip(recipes, obstacles, strict=True) if not obstacle]


def _obstacle(recipe: Recipe, device: Device) -> str | None:
    """Why the recipe cannot run on this machine's device, if it cannot."""
    here = f"{sys.platform} {platform.machine()}"
    if recipe.platforms and here not in recipe.platforms:
        what = "CUDA build" if device.kind == "cuda" else "build"
        return f"{recipe.title} has no {what} for {here}"
    if device.kind != "cuda" or recipe.cuda is None:
        return None
    # Check the compute capability only on x86-64, since Arm wheels target other GPUs. On Arm, the
    # worker finds out by running a first kernel (see `worker.device_check`).
    is_known = platform.machine() == "x86_64"
    if is_known and device.capability and not recipe.cuda.runs_on(device.capability):
        major, minor = device.capability
        return f"{recipe.title} has no kernels for compute capability {major}.{minor}"
    if device.cuda_version and device.cuda_version[0] < recipe.cuda.version:
        major, minor = device.cuda_version
        needs = f"{recipe.title} needs a driver for CUDA {recipe.cuda.version}"
        return f"{needs}, and this one ends at CUDA {major}.{minor}"
    return None

"""The `install` command: all that later runs need, made ahead for a machine with no network."""

import subprocess
import sys
from pathlib import Path

from samegraph.cache import environments_root, new_log_folder
from samegraph.cli.display import shown_progress
from samegraph.devices import Device
from samegraph.errors import Failure, Unsupported, UsageError
from samegraph.harness.choosing import check_releases, choose_backends
from samegraph.harness.plan import Choice
from samegraph.names import choose
from samegraph.options import InstallOptions
from samegraph.progress import Progress
from samegraph.workers.addons import CRC32C, LOADGEN, addon_folder
from samegraph.workers.environments import Environment
from samegraph.workers.frameworks import REFERENCE, Recipe
from samegraph.workers.interpreters import installed_backends

_BUILD = "import sysconfig; print(sysconfig.get_config_var('SOABI'))"


def run(options: InstallOptions) -> int:
    device = choose("device", options.device.partition(":")[0], ("cpu", "cuda", "mps"))
    choices = choose_backends(options.backends, installed_backends(Device(device, ""), {}))
    recipes = dict.fromkeys([REFERENCE.recipes["cpu"], *_recipes(choices, device)])
    check_releases(choices, device, {})
    logs, problems = new_log_folder(), {}
    with shown_progress() as progress:
        for environment in map(Environment, recipes):
            log = logs / f"install-{environment.recipe.name}.log"
            try:
                _install(environment, progress, log)
            except Failure as error:
                problems[environment.recipe] = error
    for recipe in recipes:
        print(f"{recipe.name}: {problems.get(recipe, 'ready')}")
    print(f"The environments are in {environments_root()}")
    named = _recipes([choice for choice in choices if choice.named], device)
    is_excused = all(isinstance(x, Unsupported) and k not in named for k, x in problems.items())
    return 0 if is_excused else 1


def _recipes(choices: list[Choice], device: str) -> list[Recipe]:
    recipes = []
    for choice in choices:
        backend = choice.backend
        modes = [mode for mode in backend.engines if device in backend.devices(mode)]
        if choice.named and not modes:
            raise UsageError(f"the {choice.name} backend does not run on {device}")
        recipes += [backend.engines[mode].framework.recipes[device] for mode in modes]
    return recipes


def _install(environment: Environment, progress: Progress, log: Path) -> None:
    """With the packages that only some runs need beside a framework."""
    if not environment.is_ready():
        environment.install(progress, log)
    python = sys.executable if environment.recipe.has_own_python else str(environment.python)
    build = subprocess.run([python, "-I", "-c", _BUILD], capture_output=True, text=True).stdout
    for _, pin in (LOADGEN, CRC32C):
        addon_folder(pin, python, build.strip(), True, progress)

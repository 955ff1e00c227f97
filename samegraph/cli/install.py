"""The `install` command, which installs ahead of time all that runs will need offline."""

import re
import subprocess
import sys
from pathlib import Path

from samegraph.backends.catalogue import REFERENCE
from samegraph.cli.commands import InstallOptions
from samegraph.cli.display import shown_progress
from samegraph.config.option_groups import Options
from samegraph.environments.addons import CRC32C, LOADGEN, addon_folder
from samegraph.environments.builds import recipes_for
from samegraph.environments.cached import Environment
from samegraph.environments.recipes import Framework
from samegraph.errors import Failure, Unsupported, UsageError
from samegraph.files.cache import environments_root, new_log_folder
from samegraph.ipc.launcher import installed_backends
from samegraph.names import choose
from samegraph.progress import Progress
from samegraph.run_config import BackendSpec
from samegraph.study.backend_selection import check_releases, choose_backends
from samegraph.system.devices import Device, cuda_devices, find_device

_PRINT_ABI = "import sysconfig; print(sysconfig.get_config_var('SOABI'))"


def run(given: Options) -> int:
    """Carry out the command, and return its exit code."""
    options = given[InstallOptions]
    device = _target(options)
    backends = choose_backends(options.backends, installed_backends(device, {}))
    frameworks = _frameworks(backends, device.kind)
    check_releases(backends, device.kind, {})
    # A recipe says how to install one environment. Of those that suit a device, take the first.
    recipes = recipes_for(REFERENCE, Device("cpu", ""))[:1]
    code = 0
    for framework, is_named in frameworks:
        try:
            recipes.append(recipes_for(framework, device)[0])
        except Unsupported as error:
            print(f"{framework.name} is unsupported: {error}", flush=True)
            # This is an error only if the user named the backend, and did not just ask for `all`.
            if is_named:
                code = 1
    logs = new_log_folder()
    states = dict.fromkeys(recipes, "ready")
    with shown_progress() as progress:
        for recipe in states:
            try:
                _install(Environment(recipe), progress, logs / f"install-{recipe.name}.log")
            except Failure as error:
                states[recipe] = str(error)
                code = 1
    for recipe, state in states.items():
        print(f"{recipe.name}: {state}")
    print(f"The environments are in {environments_root()}")
    return code


def _target(options: InstallOptions) -> Device:
    """The device to install for. This machine's GPU counts only if no flag describes another."""
    kind = choose("device", options.device.partition(":")[0], ("cpu", "cuda", "mps"))
    version = _version("--cuda-version", options.cuda_version)
    capability = _version("--compute-capability", options.compute_capability)
    if version or capability:
        if kind != "cuda":
            raise UsageError("--cuda-version and --compute-capability need --device cuda")
        return Device(kind, "", capability=capability, cuda_version=version)
    if kind == "cuda" and cuda_devices():
        return find_device(options.device)
    return Device(kind, "")


def _version(flag: str, typed: str | None) -> tuple[int, int] | None:
    if typed is None:
        return None
    found = re.fullmatch(r"([0-9]|1[0-9])(?:\.([0-9]{1,2}))?", typed.strip())
    if not found:
        raise UsageError(f"{flag} takes a version such as 12.4 or 8.0, not {typed!r}")
    return int(found[1]), int(found[2] or 0)


def _frameworks(backends: list[BackendSpec], kind: str) -> list[tuple[Framework, bool]]:
    """The frameworks that the backends need on this kind of device, and whether each was named."""
    frameworks = []
    for spec in backends:
        backend = spec.definition
        needed = [
            x for x, modes in backend.modes_by_framework() if kind in backend.devices(modes[0])
        ]
        if spec.named and not needed:
            raise UsageError(f"the {spec.name} backend does not run on {kind}")
        frameworks += [(framework, spec.named) for framework in needed]
    return frameworks


def _install(environment: Environment, progress: Progress, log: Path) -> None:
    """Install the environment, and the add-on packages that only some runs need.

    These are MLPerf's load generator and the checksum library for TFRecords. Each has a folder of
    its own, which Pythons with the same ABI share.
    """
    if not environment.is_ready():
        environment.install(progress, log)
    python = sys.executable if environment.recipe.has_own_python else str(environment.python)
    abi = subprocess.run([python, "-I", "-c", _PRINT_ABI], capture_output=True, text=True).stdout
    for _, pin in (LOADGEN, CRC32C):
        addon_folder(pin, python, abi.strip(), True, progress)

"""The `doctor` command. It starts each installed framework, and installs nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

from samegraph.backends.catalogue import REFERENCE
from samegraph.backends.inventory import cached_environments, chosen_environments, remove
from samegraph.backends.registry import broken_backends, working_backends
from samegraph.cli.commands import DoctorOptions
from samegraph.config.flag_values import listed
from samegraph.config.option_groups import Options
from samegraph.config.options import DEFAULT_TIMEOUT, InterpreterOptions
from samegraph.config.settings import Target
from samegraph.environments.builds import recipes_for
from samegraph.environments.cached import Environment, find_uv
from samegraph.environments.recipes import Framework
from samegraph.errors import Failure, NotInstalled, Unsupported
from samegraph.execution.context import start_backend
from samegraph.files.cache import cache_root, environments_root, new_log_folder
from samegraph.ipc.launcher import Launcher, StartedWorker, installed_backends
from samegraph.models.reference_client import start_reference
from samegraph.progress import Progress
from samegraph.reports.text import columns, wrapped
from samegraph.run_config import BackendSpec
from samegraph.study.backend_selection import check_option_devices, choose_backends, given_pythons
from samegraph.system.cuda_driver import GPU_IS_BUSY, driver_failure
from samegraph.system.devices import Device, describe_gpu, find_device
from samegraph.system.limits import usable_cores
from samegraph.tables.table import Line

_ORIGINS = {
    "--python": "the Python given with --python",
    "current": "the current Python",
    "cached": "its cached environment",
}


def run(given: Options) -> int:
    """Carry out the command, and return its exit code."""
    options, interpreters = given[DoctorOptions], given[InterpreterOptions]
    if options.remove:
        return _remove(listed(options.remove))
    device = find_device(options.device)
    pythons = given_pythons(interpreters.python)
    if options.backends:
        backends = choose_backends(options.backends, installed_backends(device, pythons))
        check_option_devices(backends, device.kind)
    else:
        plain = [(name, each) for name, each in working_backends() if "+" not in name]
        backends = [BackendSpec(name, name, each, named=False) for name, each in plain]
    target = Target(device.kind, usable_cores())
    launcher = Launcher(pythons, False, target.threads, new_log_folder(), Progress())
    print(f"Device: {device} ({device.name}), threads {target.threads}")
    if device.kind == "cuda":
        print(f"GPU:    {describe_gpu(device)}")
    elif failure := driver_failure():
        print(*wrapped(f"GPU:    {failure}", " " * 8), sep="\n")
    print(f"Cache:  {cache_root()}")
    start = partial(start_reference, launcher, target)
    usable = [_examine("export and reference", REFERENCE, find_device("cpu"), start, interpreters)]
    for backend in backends:
        for framework, modes in backend.definition.modes_by_framework():
            start = partial(
                start_backend, launcher, backend, modes[0], device, target, DEFAULT_TIMEOUT
            )
            title = f"{backend.label} ({', '.join(modes)})"
            usable.append(_examine(title, framework, device, start, interpreters, backend.named))
    for problem in broken_backends():
        print("", *wrapped(f"Warning: {problem}"), sep="\n")
    print("", *_inventory(), sep="\n")
    return 0 if all(usable) else 1


def _inventory() -> list[str]:
    sizes = {each: each.size() for each in cached_environments()}
    if not sizes:
        return [f"There are no cached environments in {environments_root()}"]
    lines: list[Line] = [("Environment", "MB", "State")]
    lines += [(each.name, _megabytes(size), each.state) for each, size in sizes.items()]
    lines.append(("Total", _megabytes(sum(sizes.values())), ""))
    advice = "`doctor --remove NAME` deletes one, and the next run that needs it reinstalls it."
    return [f"Cached in {environments_root()}", *columns(lines, "<><"), *wrapped(advice)]


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f}"


def _remove(words: list[str]) -> int:
    chosen = chosen_environments(words)
    code = 0
    for environment in chosen:
        size = environment.size()
        try:
            remove(environment)
        except Failure as error:
            print(f"Kept: {error}", flush=True)
            code = 1
        else:
            print(f"Removed {environment.name} ({_megabytes(size)} MB)", flush=True)
    if not chosen:
        print("There is nothing to remove.")
    return code


def _examine(
    title: str,
    framework: Framework,
    device: Device,
    start: Callable[[], StartedWorker[Any]],
    options: InterpreterOptions,
    named: bool = True,
) -> bool:
    """Print the diagnosis, and return whether a run could go ahead.

    `start` starts the framework's worker. A framework that does not support the device stops a run
    only if the user `named` it.
    """
    python_flag = f"--python {framework.name}=PATH"
    try:
        started = start()
    except NotInstalled as error:
        recipe = recipes_for(framework, device)[0]
        obstacle = "--no-install forbids that" if options.no_install else _uv_problem()
        is_usable, state = not obstacle, "not installed"
        advice = [f"A run installs {recipe.title} into {Environment(recipe).folder}"]
        if obstacle:
            advice.append(f"But {obstacle}.")
        # `passed_over` says why other Pythons that have the framework were not used.
        advice += [f"Skipped because {reason}" for reason in error.passed_over]
        advice.append(f"To use a build of your own, give {python_flag}.")
    except Unsupported as error:
        is_usable, state, advice = not named, "unsupported", [str(error)]
    except Failure as error:
        remedy = f"repair that Python or its {python_flag}"
        for recipe in framework.recipes_on(device.kind):
            if str(Environment(recipe).folder) in str(error):
                remedy = f"run `doctor --remove {recipe.name}`"
        is_usable, state, advice = False, "BROKEN", [str(error), f"To fix it, {remedy}."]
        if GPU_IS_BUSY in str(error):
            state, advice = "not tried", [str(error)]
    else:
        started.worker.close()
        details = started.details
        is_usable, state = True, f"ready, version {details['version']}"
        advice = [f"Uses {_ORIGINS[details['origin']]}: {details['interpreter']}"]
        if details.get("ran_first_kernel"):
            advice.append(f"A convolution and a matrix product gave the right values on {device}.")
        advice += [f"Skipped because {reason}" for reason in started.passed_over]
    print(f"\n{title}: {state}")
    print("\n".join(line for text in advice for line in wrapped(f"  {text}", "    ")), flush=True)
    return is_usable


def _uv_problem() -> str | None:
    try:
        find_uv()
    except Failure as error:
        return str(error)
    return None

"""Chooses the Python that a framework runs in, and starts a worker there."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Generic

from samegraph.backends.registry import working_backends
from samegraph.backends.releases import is_of_release, split_release
from samegraph.config.model_spec import ModelSpec
from samegraph.environments.addons import addon_folder
from samegraph.environments.builds import recipes_for
from samegraph.environments.cached import Environment
from samegraph.environments.checkout import users_python
from samegraph.environments.recipes import Framework
from samegraph.errors import NotInstalled, Unavailable, Unsupported, WorkerDied
from samegraph.ipc.legacy_process import SETTINGS
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import AddonService, Details, S, ServiceModule
from samegraph.names import file_stem
from samegraph.progress import Progress
from samegraph.system.devices import Device
from samegraph.system.limits import allow_many_open_files

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_FOR_EVERY_WORKER = {
    # Stop transformers from loading a third party's conversion of a repository's pickles.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    # Make an operator that Apple's GPU lacks fail, rather than run on the CPU.
    "PYTORCH_ENABLE_MPS_FALLBACK": "0",
}
# Set to 0, this variable stops NVIDIA's libraries from computing fp32 products in TF32.
_TF32_SWITCH = "NVIDIA_TF32_OVERRIDE"
# Untimed workers run side by side, so their idle threads sleep rather than spin on shared cores.
_SLEEP_WHEN_IDLE = {"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0"}
# _PROBE fails unless the given modules are installed, and _RELEASES prints packages' versions.
# Both run in the user's Python, which may have only the standard library.
_PROBE = """
import importlib.util, os, sys
for wanted in sys.argv[1:]:
    module, _, oldest = wanted.partition(">=")
    package, _, inner = module.partition(".")
    origin = importlib.util.find_spec(package).origin
    assert origin and os.path.exists(os.path.join(os.path.dirname(origin), inner))
    if oldest:
        import importlib.metadata, re  # slow to import
        def numbers(version):
            return [int(number) for number in re.findall("[0-9]+", version)]
        assert numbers(importlib.metadata.version(package)) >= numbers(oldest)
"""
_RELEASES = """
import importlib.metadata, sys
for package in sys.argv[1:]:
    print(package, *(each.version for each in importlib.metadata.distributions(name=package)))
"""


@dataclass(frozen=True)
class Interpreter:
    """A Python that a framework may run in."""

    python: str
    origin: str
    """Where it came from: `--python`; `current`, for the Python that the user started or that
    samegraph runs in; or `cached`, for an environment that samegraph installed."""
    environment: Environment | None = None


@dataclass(frozen=True)
class StartedWorker(Generic[S]):
    """A worker whose framework has been imported."""

    worker: Worker[S]
    details: dict[str, Any]
    """What the worker says of its framework, and which Python it is."""
    passed_over: list[str]
    """For each Python that has the framework but was skipped, the reason."""
    variables: dict[str, str]
    """Its environment variables."""


@dataclass(eq=False)
class Launcher:
    """Starts workers, each in a Python that has its framework, and installs one if need be."""

    given: dict[str, str]
    """The Pythons named with `--python`, by framework."""
    may_install: bool
    threads: int
    logs: Path
    progress: Progress
    packages: dict[str, tuple[str, ...]] = field(default_factory=ModelSpec("zoo", "", "").packages)
    """By framework, the further modules that the model needs. By default, what the zoo needs."""
    is_timed: bool = True
    """Whether the run times its workers. If not, their idle threads are told to sleep."""
    _failed_installs: dict[str, Unavailable] = field(default_factory=dict, init=False)
    _failed_on_gpu: dict[tuple[str, str], str] = field(default_factory=dict, init=False)
    """By framework and Python, why the user's own build cannot use the GPU."""

    def __post_init__(self) -> None:
        allow_many_open_files()  # which the workers inherit

    def start(
        self,
        framework: Framework,
        device: Device,
        service: ServiceModule[S],
        start: Callable[[S], Details],
        log_name: str,
        timeout: float,
        allows_tf32: bool = False,
        beside: Sequence[Device] = (),
    ) -> StartedWorker[S]:
        """Start a worker in the first Python whose build of the framework can use the device.

        `start` makes the first call, which imports the framework. `beside` lists further GPUs that
        the worker may use.
        """
        passed_over: list[str] = []
        try:
            for interpreter in self._candidates(framework, device):
                if reason := self._failed_on_gpu.get((framework.name, interpreter.python)):
                    passed_over.append(reason)
                    continue
                variables = self._variables(framework)
                gpus = (gpu.cuda_visible_devices() for gpu in (device, *beside))
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
                variables.pop(_TF32_SWITCH, None)
                if not allows_tf32:
                    variables[_TF32_SWITCH] = "0"
                python, own = _worker_settings(framework, interpreter, variables)
                log = self.logs / f"{file_stem(log_name)}.log"
                worker = Worker(python, service, own, log, timeout)
                try:
                    details = start(worker.rpc())
                    _check_release(framework, details)
                    if framework.has_legacy_python:
                        worker.adopt_legacy_process()
                except BaseException as error:
                    worker.close()
                    # Try the next Python also after a crash in the current one: a build that
                    # lacks its libraries, or the GPU's code, may crash at once.
                    may_be_unfit = isinstance(error, WorkerDied) and interpreter.origin == "current"
                    if not (isinstance(error, Unavailable) or may_be_unfit):
                        raise
                    passed_over.append(f"in {interpreter.python}, {error}")
                    if device.kind != "cpu" and interpreter.origin == "current":
                        self._failed_on_gpu[framework.name, interpreter.python] = passed_over[-1]
                else:
                    details |= {"interpreter": interpreter.python, "origin": interpreter.origin}
                    details["variables"] = {name: variables[name] for name in framework.variables}
                    return StartedWorker(worker, details, passed_over, own)
        except (Unavailable, Unsupported) as error:
            explained = type(error)("; ".join([*passed_over, str(error)]))
            explained.passed_over = passed_over
            raise explained from error
        raise Unavailable("; ".join(passed_over))

    def provide(self, addon: tuple[str, str], worker: Worker[Any]) -> Path | None:
        """Make an add-on importable in the worker, and install it first if need be.

        An add-on is a package that is kept outside the worker's Python. It is given as (module,
        pin), as in `environments.addons`. Returns its folder, unless that Python has the package.
        """
        module, pin = addon
        service: AddonService = worker.rpc()
        if not (build := service.lacks(module)):
            return None
        folder = addon_folder(pin, worker.python, build, self.may_install, self.progress)
        service.add_import_path(str(folder))
        return folder

    def releases(self, framework: Framework, packages: Sequence[str]) -> list[str]:
        """The versions of these packages in the Python that the framework would run in.

        If that is a cached environment, they are its recipe's pins, so nothing is installed.
        """
        if interpreter := next(self._users_interpreters(framework), None):
            command = [interpreter.python, "-P", "-c", _RELEASES, *packages]
            return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        return [x for x in framework.recipes["cpu"].packages if x.partition("=")[0] in packages]

    def check_support(self, framework: Framework, device: Device) -> None:
        """Raise `Unsupported` if no build runs on the device, and the user has none to try."""
        try:
            recipes_for(framework, device)
        except Unsupported:
            if not any(self._users_interpreters(framework)):
                raise

    def must_install(self, framework: Framework, device: Device) -> bool:
        """Whether a worker could start only after a download."""
        if any(Environment(recipe).is_ready() for recipe in framework.recipes_on(device.kind)):
            return False
        return not any(self._users_interpreters(framework))

    def _candidates(self, framework: Framework, device: Device) -> Iterator[Interpreter]:
        """The Pythons to try, in order. The cached one is installed only when it is reached."""
        yield from self._users_interpreters(framework)
        if framework.name not in self.given:
            environment = self._environment(framework, device)
            yield Interpreter(str(environment.python), "cached", environment)

    def _users_interpreters(self, framework: Framework) -> Iterator[Interpreter]:
        """The Python that `--python` names for the framework, or else others that have it."""
        if framework.name in self.given:
            yield Interpreter(self.given[framework.name], "--python")
            return
        modules = framework.modules + self.packages.get(split_release(framework.name)[0], ())
        sibling = self.given.get(framework.sibling or "")
        if sibling and _has_modules(sibling, modules):
            yield Interpreter(sibling, "--python")
        for python in _current_pythons(framework):
            if _has_modules(python, modules):
                yield Interpreter(python, "current")

    def _environment(self, framework: Framework, device: Device) -> Environment:
        environments = [Environment(recipe) for recipe in recipes_for(framework, device)]
        environment = environments[0]
        name = environment.recipe.name
        if environment.is_ready():
            return environment
        if not self.may_install:
            if older := [each for each in environments if each.is_ready()]:
                return older[0]
            advice = f"run without --no-install, or give --python {framework.name}=PATH"
            raise NotInstalled(f"{name} is not installed; {advice}")
        if name not in self._failed_installs:
            try:
                environment.install(self.progress, self.logs / f"install-{name}.log")
                return environment
            except Unavailable as error:
                self._failed_installs[name] = error
        raise self._failed_installs[name]

    def _variables(self, framework: Framework) -> dict[str, str]:
        waiting = {} if self.is_timed else _SLEEP_WHEN_IDLE
        variables = {**waiting, **framework.variables, **os.environ, **_FOR_EVERY_WORKER}
        return variables | thread_variables(self.threads)


def _worker_settings(
    framework: Framework, interpreter: Interpreter, variables: dict[str, str]
) -> tuple[str, dict[str, str]]:
    """The worker's Python and environment variables.

    A framework whose Python is too old for a worker runs in a legacy subprocess of that worker (see
    `ipc.legacy_process`). The worker then needs only NumPy, and runs in our Python.
    """
    own = interpreter.environment.variables(variables) if interpreter.environment else variables
    if not framework.has_legacy_python:
        return interpreter.python, own
    return sys.executable, variables | {SETTINGS: json.dumps([interpreter.python, own])}


def _check_release(framework: Framework, details: dict[str, Any]) -> None:
    if framework.release and not is_of_release(details["version"], framework.release):
        raise Unavailable(f"the version is {details['version']}, not {framework.release}")


def thread_variables(threads: int) -> dict[str, str]:
    """The environment variables that set the number of OpenMP and BLAS threads."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def installed_backends(device: Device, given: dict[str, str]) -> Iterator[str]:
    """The backends for `--backends installed`: all that need no install and are not a variant."""
    for name, backend in working_backends():
        frameworks = (spec.framework for spec in backend.runners.values())
        if "+" not in name and all(_is_installed(each, device, given) for each in frameworks):
            yield name


def _is_installed(framework: Framework, device: Device, given: dict[str, str]) -> bool:
    if device.kind not in framework.recipes:
        return False
    if framework.name in given:
        return True
    with suppress(Unsupported):
        if any(Environment(recipe).is_ready() for recipe in recipes_for(framework, device)):
            return True
    return any(_has_modules(python, framework.modules) for python in _current_pythons(framework))


def _current_pythons(framework: Framework) -> list[str]:
    return [] if framework.is_apart else [*dict.fromkeys([users_python(), sys.executable])]


@cache
def _has_modules(python: str, modules: tuple[str, ...]) -> bool:
    command = [python, "-P", "-c", _PROBE, *modules]
    try:
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False

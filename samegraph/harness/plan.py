"""Checks the options and resolves their defaults, before anything is installed or started."""

import math
import os
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from samegraph.cache import expanded
from samegraph.contracts import Target
from samegraph.devices import Device, find_device
from samegraph.errors import UsageError
from samegraph.limits import usable_cores
from samegraph.names import choose
from samegraph.optimizers import OPTIMIZERS, Optimizer
from samegraph.options import RunOptions, VerifyOptions
from samegraph.plugins import load_plugin
from samegraph.workers.frameworks import ALL, BACKENDS, Backend, framework_names

MODES = ("infer", "train")


@dataclass(frozen=True)
class Choice:
    """A backend as the user asked for it."""

    name: str
    label: str
    backend: Backend
    named: bool


@dataclass(frozen=True)
class Timing:
    rounds: int | None
    repeats: int


@dataclass(frozen=True)
class Plan:
    model: str
    batch_size: int
    modes: tuple[str, ...]
    choices: list[Choice]
    device: Device
    target: Target
    gate: str
    """afresh, cached or off."""
    timing: Timing | None
    pythons: dict[str, str]
    may_install: bool
    timeout: float
    json: Path | None
    csv: Path | None


def make_plan(options: VerifyOptions) -> Plan:
    device = find_device(options.device)
    model = choose_model(options.model)
    network = load_plugin("zoo.catalogue").NETWORKS[model]
    _check_whole("--batch-size", options.batch_size, 1, 2**24)
    _check_whole("--threads", options.threads, 1, 4096)
    check_seed(options.seed)
    if not 0 <= options.weight_decay < math.inf:
        raise UsageError(f"--weight-decay must be zero or more, not {options.weight_decay}")
    if not 0 < options.timeout <= 1e6:
        raise UsageError(
            f"--timeout must be above 0 and at most 1e6 seconds, not {options.timeout}"
        )
    gate, timing = "afresh", None
    if isinstance(options, RunOptions):
        _check_whole("--rounds", options.rounds, 1, 100_000)
        _check_whole("--repeats", options.repeats, 1, 1000)
        if options.no_verify and options.reverify:
            raise UsageError("--no-verify and --reverify contradict each other")
        gate = "off" if options.no_verify else "afresh" if options.reverify else "cached"
        timing = Timing(options.rounds, options.repeats)
    json, csv = (
        None if path is None else output_path(flag, path)
        for flag, path in (("--json", options.json), ("--csv", options.csv))
    )
    if json and json == csv:
        raise UsageError("--json and --csv name the same file")
    own_batch = network.cpu_batch if device.kind == "cpu" else network.gpu_batch
    return Plan(
        model=model,
        batch_size=options.batch_size or own_batch,
        modes=MODES if options.mode is None else (choose("mode", options.mode, MODES),),
        choices=choose_backends(options.backends),
        device=device,
        target=Target(
            device=device.kind,
            threads=options.threads or usable_cores(),
            precision=choose("precision", options.precision, ["fp32"]),
            seed=options.seed,
            optimizer=Optimizer(
                choose("optimizer", options.optimizer, OPTIMIZERS), float(options.weight_decay)
            ),
        ),
        gate=gate,
        timing=timing,
        pythons=given_pythons(options.python),
        may_install=not options.no_install,
        timeout=options.timeout,
        json=json,
        csv=csv,
    )


def choose_model(typed: str) -> str:
    return choose("model", typed, load_plugin("zoo.catalogue").NETWORKS)


def check_seed(seed: int) -> None:
    _check_whole("--seed", seed, 0, 2**31 - 2)


def choose_backends(typed: tuple[str, ...]) -> list[Choice]:
    """A backend named twice runs twice; `all` adds only those that are not named."""
    words = [word for item in typed for word in item.split(",") if word.strip()]
    if not words:
        raise UsageError("--backends names no backend")
    names = [choose("backend", word, [*BACKENDS, "all"]) for word in words]
    choices, seen = [], Counter[str]()
    for word in names:
        for name in [n for n in ALL if n not in names and not seen[n]] if word == "all" else [word]:
            seen[name] += 1
            label = name if seen[name] == 1 else f"{name}#{seen[name]}"
            choices.append(Choice(name, label, BACKENDS[name], named=word != "all"))
    return choices


def given_pythons(typed: tuple[str, ...]) -> dict[str, str]:
    pythons = {}
    for item in typed:
        name, _, path = item.partition("=")
        if not path:
            raise UsageError(f"--python takes NAME=PATH, not {item!r}")
        framework = choose("framework", name, framework_names())
        found = shutil.which(expanded(path))
        if found is None:
            raise UsageError(f"--python {framework}: {path} is not an executable file")
        if not _is_recent_python(found):
            raise UsageError(f"--python {framework}: {path} is not Python 3.11 or newer")
        # Not resolved: a virtual environment's Python is a link to one without its packages.
        pythons[framework] = str(Path(found).absolute())
    return pythons


def _is_recent_python(path: str) -> bool:
    probe = [path, "-c", "import sys; print(sys.version_info >= (3, 11))"]
    try:
        done = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"True" in done.stdout


def output_path(flag: str, typed: str) -> Path:
    """Refused now, rather than after the minutes that it takes to have something to write."""
    try:
        path = expanded(typed).resolve()
        is_special, has_folder = path.exists() and not path.is_file(), path.parent.is_dir()
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{flag}: cannot use {typed}: {error}") from error
    if is_special:
        raise UsageError(f"{flag}: {typed!r} is not a regular file")
    if not has_folder:
        raise UsageError(f"{flag}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"{flag}: the folder {path.parent} is not writable")
    return path


def _check_whole(flag: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise UsageError(f"{flag} must be a whole number from {least} to {most}, not {value!r}")

"""Checks the options and resolves their defaults, before anything is installed or started."""

import math
import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from samegraph.cache import expanded
from samegraph.contracts import Target
from samegraph.devices import Device, find_device
from samegraph.errors import UsageError
from samegraph.limits import usable_cores
from samegraph.names import choose
from samegraph.optimizers import OPTIMIZERS, Optimizer
from samegraph.options import GateOptions, RunOptions, VerifyOptions
from samegraph.origins import Origin, parse_origin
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
    origin: Origin
    payload: bytes | None
    """The module that the Python API was given."""
    batch_size: int | None
    shapes: dict[str, tuple[int, ...]]
    inputs: Path | None
    expect: Path | None
    against: Path | None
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
    reproducers: Path | None


def make_plan(options: GateOptions, payload: bytes | None = None) -> Plan:
    device = find_device(options.device)
    origin = Origin("object", options.model, "") if payload else parse_origin(options.model)
    inputs, expect, against = _compared_files(options)
    read = [path for path in (Path(origin.location), inputs, expect, against) if path]
    check_batch_size(options.batch_size)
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
        None if path is None else output_path(flag, path, read)
        for flag, path in (("--json", options.json), ("--csv", options.csv))
    )
    if json and json == csv:
        raise UsageError("--json and --csv name the same file")
    return Plan(
        origin=origin,
        payload=payload,
        batch_size=options.batch_size,
        shapes=given_shapes(options.shape),
        inputs=inputs,
        expect=expect,
        against=against,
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
        reproducers=_output_folder("--reproducers", options.reproducers),
    )


def _compared_files(options: GateOptions) -> tuple[Path | None, Path | None, Path | None]:
    other = options.against if isinstance(options, VerifyOptions) else None
    inputs, expect, against = (
        None if typed is None else expanded(typed).absolute()
        for typed in (options.inputs, options.expect, other)
    )
    for flag, path in (("--inputs", inputs), ("--expect", expect), ("--against", against)):
        if path and not os.path.exists(path):  # noqa: PTH110 (it does not raise for a long name)
            raise UsageError(f"{flag}: there is no file {path}")
    if against and (expect or options.backends != ("all",) or options.mode not in (None, "infer")):
        raise UsageError(
            "--against compares two files in inference, with no --backends or --expect"
        )
    if expect and isinstance(options, RunOptions) and options.no_verify:
        raise UsageError("--no-verify and --expect contradict each other")
    return inputs or (expect if expect and expect.is_dir() else None), expect, against


def given_shapes(typed: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for item in typed:
        name, _, sizes = item.rpartition("=")
        if not re.fullmatch(r"[1-9]\d{0,18}([xX,][1-9]\d{0,18})*", sizes.strip(), re.A):
            raise UsageError(f"--shape takes NAME=1x128, with sizes above zero, not {item!r}")
        if name in shapes:
            raise UsageError(f"--shape gives {name or 'the input'} twice")
        shapes[name] = tuple(map(int, re.split("[xX,]", sizes)))
    return shapes


def check_batch_size(batch_size: int | None) -> None:
    _check_whole("--batch-size", batch_size, 1, 2**24)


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


def _output_folder(flag: str, typed: str | None) -> Path | None:
    if typed is None:
        return None
    path = expanded(typed).absolute()
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"{flag}: {nearest} is not a writable folder")
    return path


def output_path(flag: str, typed: str, read: Iterable[Path]) -> Path:
    """Refused now, rather than after the minutes that it takes to have something to write."""
    try:
        path = expanded(typed).resolve()
        is_special, has_folder = path.exists() and not path.is_file(), path.parent.is_dir()
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{flag}: cannot use {typed}: {error}") from error
    if is_special:
        raise UsageError(f"{flag}: {typed!r} is not a regular file")
    if path.exists() and any(x.is_absolute() and x.is_file() and path.samefile(x) for x in read):
        raise UsageError(f"{flag}: {typed} is one of the files to read")
    if not has_folder:
        raise UsageError(f"{flag}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"{flag}: the folder {path.parent} is not writable")
    return path


def _check_whole(flag: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise UsageError(f"{flag} must be a whole number from {least} to {most}, not {value!r}")

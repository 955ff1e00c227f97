"""Turns what a user typed for one flag into its value, or says what is wrong with it."""

import math
import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from samegraph.cache import expanded
from samegraph.errors import UsageError
from samegraph.harness.plan import Choice, Shapes
from samegraph.names import choose
from samegraph.options import InputOptions
from samegraph.origins import Origin, adjusted
from samegraph.workers.backends import ALL
from samegraph.workers.registry import backend_names, find_backend, framework_names

_SIZES = r"[1-9]\d{0,18}([xX][1-9]\d{0,18})*"


def listed(typed: Iterable[str]) -> list[str]:
    return [word.strip() for item in typed for word in item.split(",") if word.strip()]


def given_shapes(typed: tuple[str, ...]) -> list[Shapes]:
    """One for each place in the lists: the shapes of a model's inputs change together."""
    lists: dict[str, list[tuple[int, ...]]] = {}
    for item in typed:
        name, _, sizes = item.rpartition("=")
        words = listed([sizes])
        if not words or not all(re.fullmatch(_SIZES, word, re.A) for word in words):
            raise UsageError(f"--shape takes NAME=1x128, with sizes above zero, not {item!r}")
        if name in lists:
            raise UsageError(f"--shape gives {name or 'the input'} twice")
        lists[name] = [tuple(map(int, re.split("[xX]", word))) for word in words]
    count = max(map(len, lists.values()), default=1)
    if any(len(shapes) not in (1, count) for shapes in lists.values()):
        raise UsageError("--shape: lists go together place by place, so they must be equally long")
    return [{name: x[place % len(x)] for name, x in lists.items()} for place in range(count)]


def given_size(typed: str | None) -> tuple[int, ...]:
    if typed is None:
        return ()
    if not re.fullmatch(_SIZES, typed.strip(), re.A):
        raise UsageError(f"--input-size takes 64, 64x48 or 1x64x64, not {typed!r}")
    size = tuple(map(int, re.split("[xX]", typed.strip())))
    check_whole("--input-size", max(size), 1, 2**24)
    return size


def adjusted_as_asked(origin: Origin, options: InputOptions, saved: Any = None) -> Origin:
    """What the flags leave open is as the `saved` checkpoint has it."""
    check_whole("--num-classes", options.num_classes, 1, 2**24)
    classes, size = saved.adjustments(origin) if saved else (None, ())
    classes, size = options.num_classes or classes, given_size(options.input_size) or size
    return adjusted(origin, classes, size, options.pretrained)


def opened_checkpoint(typed: str | None) -> Any:
    if typed is None:
        return None
    from samegraph.training.checkpoints import Checkpoint  # slow to import

    return Checkpoint(expanded(typed).absolute())


def with_xla(choices: list[Choice]) -> list[Choice]:
    plain, compiled = "tensorflow", "tensorflow+xla"
    if not any(choice.name in (plain, compiled) for choice in choices):
        raise UsageError("--xla is for tensorflow, which is not among the --backends")
    if any(choice.name == compiled for choice in choices):
        return [choice for choice in choices if choice.name != plain]
    return [
        Choice(compiled, x.label.replace(plain, compiled), find_backend(compiled), x.named)
        if x.name == plain
        else x
        for x in choices
    ]


def given_bytes(flag: str, typed: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)b?", typed.strip(), re.I | re.A)
    if not found or not 0 < float(found[1]) < 1e15:
        raise UsageError(f"{flag} takes a size such as 4GB or 512MiB, not {typed!r}")
    unit: int = (1024 if found[3] else 1000) ** (1 + "kmgt".index(found[2].lower()))
    return math.ceil(float(found[1]) * unit)


def check_batch_size(batch_size: int | None) -> None:
    check_whole("--batch-size", batch_size, 1, 2**24)


def check_seed(seed: int) -> None:
    check_whole("--seed", seed, 0, 2**31 - 2)


def choose_backends(typed: tuple[str, ...], everything: Iterable[str] = ALL) -> list[Choice]:
    """A backend named twice runs twice; `all` adds those of `everything` that are not named."""
    words = listed(typed)
    if not words:
        raise UsageError("--backends names no backend")
    names = [choose("backend", word, [*backend_names(), "all"]) for word in words]
    choices, seen = [], Counter[str]()
    for word in names:
        unnamed = (name for name in everything if name not in names and not seen[name])
        for name in list(unnamed) if word == "all" else [word]:
            seen[name] += 1
            label = name if seen[name] == 1 else f"{name}#{seen[name]}"
            choices.append(Choice(name, label, find_backend(name), named=word != "all"))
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


def output_folder(flag: str, typed: str | None) -> Path | None:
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


def check_whole(flag: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise UsageError(f"{flag} must be a whole number from {least} to {most}, not {value!r}")


def check_positive(flag: str, value: float | None, most: float) -> None:
    if value is not None and not 0 < value <= most:
        raise UsageError(f"{flag} must be above 0 and at most {most:,.0f}, not {value}")


def output_paths(typed: dict[str, str | None], read: list[Path]) -> dict[str, Path]:
    """By the name of the option, for those that were given."""
    paths: dict[str, Path] = {}
    for name, text in typed.items():
        if text is not None:
            flag = f"--{name}".replace("_", "-")
            path = output_path(flag, text, read)
            if earlier := next((other for other in paths if paths[other] == path), None):
                raise UsageError(f"--{earlier.replace('_', '-')} and {flag} name the same file")
            paths[name] = path
    return paths

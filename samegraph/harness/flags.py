"""Turns what a user typed for one flag into its value, or says what is wrong with it."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from samegraph.cache import expanded
from samegraph.errors import UsageError
from samegraph.harness.plan import Shapes
from samegraph.options import InputOptions
from samegraph.origins import Origin, adjusted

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

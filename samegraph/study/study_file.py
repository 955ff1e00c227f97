"""Reads a study: a TOML file of options, with a `[[sweep]]` table for each sweep."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from samegraph.config.keywords import as_flags
from samegraph.config.options import (
    OUTPUTS,
    GateOptions,
    LatencyOptions,
    ProfileOptions,
    TrainOptions,
    VerifyOptions,
)
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.files.text import check_format, read_text

FORMAT = 1
_Options = TypeVar("_Options", bound=GateOptions)
_OF_THE_WHOLE = (*OUTPUTS, "top", "resume", "dry_run", "device", "cluster")
_READ = ("inputs", "expect", "against", "data_dir", "checkpoint")
_PATHS = (*OUTPUTS, *_READ, "reproducers", "checkpoint_dir")
_COMMANDS = {
    "latency": LatencyOptions,
    "verify": VerifyOptions,
    "profile": ProfileOptions,
    "train": TrainOptions,
}


def sweeps_of(kind: type[_Options], given: dict[str, Any]) -> list[_Options]:
    """What is `given` comes before a sweep's values, and those before the file's shared ones."""
    if given.get("study") is None:
        return [kind(**given)]
    path = expanded(given["study"]).absolute()
    text = read_text(path)
    try:
        shared, tables = _tables(text)
        common = _options(kind, shared, path.parent)
        sweeps = [_options(kind, table, path.parent) for table in tables]
        if misplaced := [name for sweep in sweeps for name in sweep if name in _OF_THE_WHOLE]:
            raise UsageError(f"{misplaced[0]} belongs above the first [[sweep]]")
    except UsageError as error:
        raise UsageError(f"{given['study']}: {error}") from error
    return [kind(**common | sweep | given) for sweep in sweeps]


def _tables(text: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    try:
        shared = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"it is not TOML: {error}") from error
    own: dict[str, list[Any]] = {"format": [], "sweep": []}
    for key in [key for key in shared if key.lower() in own]:
        value = shared.pop(key)
        own[key.lower()] += value if isinstance(value, list) else [value]
    for version in own["format"]:
        check_format("it", version, FORMAT)
    if not all(isinstance(table, dict) for table in own["sweep"]):
        raise UsageError("sweep must be a table, under a line [[sweep]]")
    return shared, own["sweep"] or [{}]


def _options(kind: type, table: dict[str, Any], folder: Path) -> dict[str, Any]:
    for key in table:
        name = key.lower().replace("-", "_")
        if name == "study":
            raise UsageError("a study cannot name another")
        owners = [command for command, other in _COMMANDS.items() if hasattr(other, name)]
        if len(owners) == 1 and not hasattr(kind, name):
            raise UsageError(f"{key} is an option of the `{owners[0]}` command")
    options = as_flags(kind, table)
    options |= {name: str(folder / expanded(options[name])) for name in _PATHS if name in options}
    if {*options.get("dataset", "")} & {*"./"}:
        options["dataset"] = str(folder / expanded(options["dataset"]))
    if "model" in options:
        options["model"] = tuple(_beside(folder, item) for item in options["model"])
    return options


def _beside(folder: Path, models: str) -> str:
    """A model's file is found from the study's folder."""
    words = [models] if os.path.lexists(folder / models) else models.split(",")
    is_file = re.compile(r"(?!hf:|timm:|torchvision:).*\.(onnx|py:\w+)", re.I).fullmatch
    return ",".join(str(folder / expanded(x)) if is_file(x) else x for x in map(str.strip, words))

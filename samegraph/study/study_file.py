"""Reads a study: a TOML file of options, with a `[[sweep]]` table for each sweep.

A sweep is a set of options whose lists, such as batch sizes, are run in every combination.
"""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from samegraph.config.keywords import parse_keywords
from samegraph.config.option_groups import OptionGroups, Options, declared_options
from samegraph.config.options import OUTPUTS
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.files.text import check_format, read_text
from samegraph.workloads.registry import WORKLOADS

FORMAT = 1
"""The version of the study file's format, which a file may state as `format`."""
# The options that all sweeps must share.
_STUDY_WIDE = (*OUTPUTS, "top", "resume", "dry_run", "device", "cluster")
# The options that name files to read. Like all `_PATHS`, they are relative to the study file.
_READ = ("inputs", "expect", "against", "data_dir", "checkpoint")
_PATHS = (*OUTPUTS, *_READ, "reproducers", "checkpoint_dir")


def sweeps_of(command: str, given: dict[str, Any]) -> list[Options]:
    """The options of each sweep of `--study`, or of the one sweep that `given` describes.

    The `given` options override a sweep's table, which overrides the top of the file.
    """
    groups = WORKLOADS[command].all_groups
    if given.get("study") is None:
        return [Options(groups, given)]
    path = expanded(given["study"]).absolute()
    text = read_text(path)
    try:
        shared, tables = _tables(text)
        common = _options(groups, shared, path.parent)
        sweeps = [_options(groups, table, path.parent) for table in tables]
        if misplaced := [name for sweep in sweeps for name in sweep if name in _STUDY_WIDE]:
            raise UsageError(f"{misplaced[0]} belongs above the first [[sweep]]")
    except UsageError as error:
        raise UsageError(f"{given['study']}: {error}") from error
    return [Options(groups, common | sweep | given) for sweep in sweeps]


def _tables(text: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Split the TOML into its top-level options and its `[[sweep]]` tables (at least one)."""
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


def _options(groups: OptionGroups, table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Check one table's options, and resolve its paths from the study's folder."""
    for key in table:
        name = key.lower().replace("-", "_")
        if name == "study":
            raise UsageError("a study cannot name another")
        owners = [x.name for x in WORKLOADS.values() if name in declared_options(x.all_groups)]
        if owners and name not in declared_options(groups):
            raise UsageError(f"{key} is an option of the `{owners[0]}` command")
    options = parse_keywords(groups, table)
    options |= {name: str(folder / expanded(options[name])) for name in _PATHS if name in options}
    # `dataset` is either a name or a path. A dot or a slash marks a path.
    if re.search("[./]", options.get("dataset", "")):
        options["dataset"] = str(folder / expanded(options["dataset"]))
    if "model" in options:
        options["model"] = tuple(_beside(folder, item) for item in options["model"])
    return options


def _beside(folder: Path, models: str) -> str:
    """Resolve the paths of model files from the study's folder."""
    # Commas separate models, unless the whole text is the name of an existing file.
    words = [models] if os.path.lexists(folder / models) else models.split(",")
    is_file = re.compile(r"(?!hf:|timm:|torchvision:).*\.(onnx|py:\w+)", re.I).fullmatch
    return ",".join(str(folder / expanded(x)) if is_file(x) else x for x in map(str.strip, words))

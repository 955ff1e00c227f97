"""Decides whether OLD and NEW are models or result files, compares them, and writes the files."""

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from samegraph.comparison.budget import check_budget, parse_budget
from samegraph.comparison.options import (
    MODEL_GROUPS,
    ComparedOutputOptions,
    CompareOptions,
    ComparisonOutputOptions,
)
from samegraph.comparison.planning import model_configs
from samegraph.comparison.result_files import compare_runs
from samegraph.comparison.revisions import names_a_revision
from samegraph.config.flag_values import given_percent
from samegraph.config.option_groups import Options, declared_options, flag_of
from samegraph.enums import Mode, Precision
from samegraph.errors import UsageError
from samegraph.files.cache import expanded, scratch_folder
from samegraph.files.streams import is_stream, write_output
from samegraph.files.writing import write_each
from samegraph.models.files_read import files_read
from samegraph.progress import Progress
from samegraph.reports.comparison import as_markdown
from samegraph.reports.page import write_page
from samegraph.results.comparison import Comparison
from samegraph.results.files import load_results_file, write_json
from samegraph.results.records import RunResults
from samegraph.study.output_paths import output_paths


def run_comparison(options: Options, progress: Progress) -> tuple[RunResults, dict[str, Path]]:
    """Compare OLD with NEW. Returns results that have a `comparison`, and the files to write."""
    given = options[CompareOptions]
    threshold = given_percent("--threshold", given.threshold)
    files = [typed for typed in (given.old, *given.new) if _is_result_file(typed)]
    if len(files) == 1:
        raise UsageError(
            f"compare takes two result files or two models, and only {files[0]} is a result file"
        )
    if files and len(given.new) > 1:
        raise UsageError("compare takes only two result files; several NEW must be models")
    first, *others = (
        Comparison(kind="files" if files else "models", old=given.old, new=new, threshold=threshold)
        for new in given.new
    )
    if files:
        return _of_files(options, first)
    return _of_models(options, replace(first, other_candidates=others), progress)


def write_outputs(results: RunResults, paths: dict[str, Path]) -> None:
    """Write the files of `--json`, `--markdown` and `--html`."""
    writers: dict[str, Callable[[Path], None]] = {
        "json": partial(write_json, results),
        "markdown": lambda path: write_output(path, as_markdown(results)),
        "html": partial(write_page, [results]),
    }
    write_each(partial(writers[name], path) for name, path in paths.items())


def _is_result_file(typed: str) -> bool:
    """Whether an argument is a result file: it ends in .json, is a pipe, or holds JSON."""
    if names_a_revision(typed):
        return False
    if typed.lower().endswith(".json"):
        return True
    path = expanded(typed)
    if not os.path.exists(path) or path.is_dir():  # noqa: PTH110 (it does not raise for a long name)
        return False
    if is_stream(path):
        return True
    if not os.access(path, os.R_OK):
        raise UsageError(f"cannot read {path}")
    with path.open("rb") as file:
        # Skip white space, and the bytes of a byte order mark in UTF-8 or UTF-16.
        return file.read(64).lstrip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe").startswith(b"{")


def _output_paths(options: Options, read: Collection[Path]) -> dict[str, Path]:
    return output_paths(vars(options[ComparisonOutputOptions]), read)


def _of_files(options: Options, comparison: Comparison) -> tuple[RunResults, dict[str, Path]]:
    for name, declared in declared_options(MODEL_GROUPS).items():
        if options.values[name] != declared.default:
            raise UsageError(f"{flag_of(name)} is for comparing two models, not two result files")
    if options[ComparisonOutputOptions].save_int8:
        raise UsageError("--save-int8 is for comparing two models, not two result files")
    files = expanded(comparison.old), expanded(comparison.new)
    paths = _output_paths(options, files)
    old, new = map(load_results_file, files)
    compare_runs(old, new, comparison)
    return replace(new, comparison=comparison), paths


def _of_models(
    options: Options, comparison: Comparison, progress: Progress
) -> tuple[RunResults, dict[str, Path]]:
    wanted = options[ComparedOutputOptions]
    budget = parse_budget(wanted.error_budget)
    with scratch_folder() as scratch:
        configs = model_configs(options, scratch, progress)
        if budget and configs[0].modes == (Mode.TRAIN,):
            raise UsageError("--error-budget needs the outputs of --mode infer")
        paths = {}
        if any(vars(options[ComparisonOutputOptions]).values()):
            read = [x for config in configs for each in files_read(config).values() for x in each]
            paths = _output_paths(options, read)
        kept = paths.pop("save_int8", None)
        if kept and sum(config.settings.precision == Precision.INT8 for config in configs) != 1:
            raise UsageError("--save-int8 needs one int8 model, as in --precision fp32,int8")
        from samegraph.comparison.models import compare_models  # slow to import

        results = compare_models(configs, comparison, wanted.eval_samples, kept, scratch, progress)
    for candidate in comparison.candidates:
        check_budget(budget, candidate)
    return replace(results, comparison=comparison), paths

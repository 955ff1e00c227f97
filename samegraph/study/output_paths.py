"""Checks that an output path may be written. Every command's output flags are checked here."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from samegraph.config.option_groups import flag_of
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.files.paths import check_replaceable
from samegraph.files.streams import is_stream
from samegraph.reports.appending import read_sheet
from samegraph.reports.spreadsheet import column_names
from samegraph.results.files import read_results
from samegraph.results.records import RunResults

_FORMAT_SUFFIXES = {
    *(".json", ".csv", ".html", ".htm", ".md", ".svg", ".onnx", ".safetensors", ".py", ".toml"),
    *(".png", ".jpg", ".jpeg", ".pdf", ".xlsx", ".xls", ".xml", ".yaml", ".parquet", ".gz", ".zip"),
}
_OTHER_KIND = "{} exists, and is not {}; name another file, or delete it"


@dataclass(frozen=True)
class _Kind:
    """The format that one output flag writes."""

    title: str
    suffixes: tuple[str, ...]
    check_existing: Callable[[Path], object]
    """Raises `UsageError` unless the file may be written over."""
    needs_file: bool = False
    """Whether the output must be a regular file, rather than a stream such as a pipe."""


def _check_results(path: Path) -> None:
    """Refuse a JSON file unless it holds one finished run of samegraph's."""
    try:
        results, _ = read_results(path)
    except UsageError as error:
        raise UsageError(_OTHER_KIND.format(path, "results that this samegraph reads")) from error
    advice = "add --resume, name another file, or delete it"
    if results.runs > 1:
        raise UsageError(f"{path} holds the cells of {results.runs} runs; {advice}")
    if _is_unfinished(results):
        raise UsageError(f"{path} holds an unfinished run; {advice}")


def _is_unfinished(results: RunResults) -> bool:
    """Whether replacing the file would lose work that `--resume` could continue."""
    if results.is_sweep and results.finished_cells:
        has_gaps = any(row.cell not in results.finished_cells for row in results.rows)
        return results.interrupted or has_gaps or bool(results.errors)
    # An interrupted training run's file may be replaced: its checkpoints hold the same data.
    return results.interrupted and not any(row.training for row in results.rows)


def _check_table(path: Path) -> None:
    """Refuse a CSV file that `--csv-file` has appended to, or that has a user's own columns."""
    try:
        sheet = read_sheet(path)
    except UsageError as error:
        raise UsageError(_OTHER_KIND.format(path, "a table of samegraph's")) from error
    if "appended" in sheet.columns:
        is_history = any(value.lower() != "false" for value in sheet.values("appended"))
    else:  # early files of format 1 lack that column
        is_history = len(sheet.values("date")) > 1
    advice = "add to it with --csv-file, name another file, or delete it"
    if is_history:
        raise UsageError(f"{path} holds the lines of earlier runs; {advice}")
    if added := [name for name in sheet.columns if name not in column_names()]:
        raise UsageError(f"{path} has a column of its own, {added[0]!r}; {advice}")


def _check_signature(pattern: bytes, what: str, path: Path) -> None:
    """Refuse a file whose first and last bytes do not match the pattern of samegraph's output."""
    with path.open("rb") as file:
        head = file.read(1024)
        file.seek(max(len(head), path.stat().st_size - 64))
        if not re.match(pattern, head + file.read(), re.S):
            raise UsageError(_OTHER_KIND.format(path, f"{what} of samegraph's"))


def _check_onnx(path: Path) -> None:
    from samegraph.onnx_io.file import external_locations  # slow to import

    try:
        external_locations(path)
    except UsageError as error:
        raise UsageError(_OTHER_KIND.format(path, "an ONNX model")) from error


# Patterns that recognise the files which samegraph wrote, for `_check_signature`.
_PAGE = rb"<!DOCTYPE html>.*<title>samegraph results</title>"
_MARKDOWN = rb"# samegraph (results|comparison)\s"
_PICTURE = rb'<svg xmlns="[^"]*" viewBox="[^"]*" width="\d+"><rect width="100%" height="100%"'
_TRACE = rb'\{"traceEvents": \[.*"displayTimeUnit": "ms"\}$'
_KINDS = {
    "json": _Kind("JSON", (".json",), _check_results),
    "csv": _Kind("CSV", (".csv",), _check_table),
    "csv_file": _Kind("CSV", (".csv",), read_sheet, needs_file=True),
    "html": _Kind("HTML", (".html", ".htm"), partial(_check_signature, _PAGE, "a report")),
    "markdown": _Kind("Markdown", (".md",), partial(_check_signature, _MARKDOWN, "a report")),
    "svg": _Kind("SVG", (".svg",), partial(_check_signature, _PICTURE, "a plot")),
    "trace": _Kind("JSON", (".json",), partial(_check_signature, _TRACE, "a trace")),
    "output": _Kind("ONNX", (".onnx",), _check_onnx, needs_file=True),
    "save_int8": _Kind("ONNX", (".onnx",), _check_onnx, needs_file=True),
}


def output_paths(
    typed: Mapping[str, str | None], read: Collection[Path], resumes: bool = False
) -> dict[str, Path]:
    """Check the output paths that were given, and return them by the name of their option.

    `read` are the run's input files, which must not be overwritten. A bad path raises `UsageError`
    now, rather than after the minutes that it takes to have a result. With `resumes`, the
    `--json` file will be continued, so its contents are not checked here.
    """
    paths: dict[str, Path] = {}
    for name, text in typed.items():
        if text is None:
            continue
        flag = flag_of(name)
        try:
            path = _checked(name, text, read, is_continued=resumes and name == "json")
        except UsageError as error:
            raise UsageError(f"{flag}: {error}") from error
        except (OSError, RuntimeError) as error:
            raise UsageError(f"{flag}: cannot use {text}: {error}") from error
        if earlier := next((other for other in paths if paths[other] == path), None):
            raise UsageError(f"{flag_of(earlier)} and {flag} name the same file")
        paths[name] = path
    return paths


def _checked(name: str, typed: str, read: Collection[Path], is_continued: bool) -> Path:
    kind = _KINDS[name]
    path = expanded(typed).absolute()
    if is_stream(path) and not (kind.needs_file or is_continued):
        return path
    if is_stream(path) or (path.exists() and not path.is_file()):
        raise UsageError(f"{typed!r} is not a regular file")
    suffix = path.suffix.lower()
    path = path.resolve()
    check_replaceable(path, read)
    if not path.parent.is_dir():
        raise UsageError(f"the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"the folder {path.parent} is not writable")
    if path.exists() and path.stat().st_size and not is_continued:
        kind.check_existing(path)
    # For a model, take any suffix as a format, since model formats are too many to list.
    names_a_format = bool(suffix) if kind.title == "ONNX" else suffix in _FORMAT_SUFFIXES
    if names_a_format and suffix not in kind.suffixes:
        usual = kind.suffixes[0]
        raise UsageError(f"it writes {kind.title}, not {suffix}; end the name in {usual}")
    return path

"""Appends results to an existing CSV file, and keeps its columns aligned."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samegraph.errors import UsageError
from samegraph.files.cache import cache_folder, fingerprint, locked, write_atomically
from samegraph.files.text import TextFile, read_text_file

_REQUIRED_COLUMNS = {"model", "backend"}
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?:\r\n|\r|\n|$)', re.I)


@dataclass(frozen=True)
class Sheet:
    """A samegraph CSV file, which a spreadsheet program may have saved again in its own dialect."""

    file: TextFile
    header: list[str]
    lines: list[list[str]]
    separator: str = ","
    separator_line: str = ""
    """Excel's `sep=;`, above the header."""

    @property
    def columns(self) -> list[str]:
        """The column names, stripped and in lower case."""
        return [name.strip().lower() for name in self.header]

    @property
    def has_decimal_commas(self) -> bool:
        """Whether numbers are written as `1,5`."""
        cells = (cell for line in self.lines for cell in line)
        return self.separator != "," and any(re.fullmatch(r"-?\d+,\d+", cell) for cell in cells)

    def values(self, column: str) -> set[str]:
        """The distinct values in a column."""
        return {dict(zip(self.columns, x, strict=False)).get(column, "") for x in self.lines}


def read_sheet(path: Path) -> Sheet:
    """Read a samegraph CSV file, which may be missing. Raises `UsageError` for any other file."""
    file = read_text_file(path) if path.exists() else TextFile("")
    text, separator_line = file.text, ""
    if declared := _SEPARATOR_LINE.match(text):
        separator, text = declared[1], text[declared.end() :]
        separator_line = f"sep={separator}\r\n"
    else:
        separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    if not text.strip():
        return Sheet(file, [], [], separator, separator_line)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    try:
        header, *lines = filter(None, reader)
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}") from error
    sheet = Sheet(file, header, lines, separator, separator_line)
    if not set(sheet.columns) >= _REQUIRED_COLUMNS:
        raise UsageError(f"{path} is not a samegraph CSV file")
    if any(len(line) > len(header) for line in lines):
        raise UsageError(f"a line of {path} has more cells than its header")
    return sheet


def append_lines(added: list[dict[str, Any]], path: Path) -> None:
    """Append lines in the file's own dialect. A column that it lacks is added on the right."""
    with locked(cache_folder("locks") / fingerprint(str(path))):
        sheet = read_sheet(path)
        text = io.StringIO()
        new_columns = [name for name in added[0] if name not in sheet.columns]
        header = sheet.header + new_columns
        writer = csv.writer(text, delimiter=sheet.separator)
        writer.writerow(header)
        writer.writerows(line + [""] * (len(header) - len(line)) for line in sheet.lines)
        mark = "," if sheet.has_decimal_commas else "."
        for line in added:
            cells = map(line.get, sheet.columns + new_columns)
            writer.writerow(str(x).replace(".", mark) if isinstance(x, float) else x for x in cells)
        write_atomically(path, sheet.file.encoded(sheet.separator_line + text.getvalue()))

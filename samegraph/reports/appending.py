"""Adds lines to a CSV that earlier runs have written, and keeps it one table."""

import codecs
import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samegraph.cache import cache_folder, fingerprint, locked, write_atomically
from samegraph.errors import UsageError
from samegraph.text_files import read_text

_OUR_COLUMNS = {"model", "backend"}


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    lines: list[list[str]]
    separator: str = ","
    mark: str = ""

    @property
    def has_decimal_commas(self) -> bool:
        cells = (cell for line in self.lines for cell in line)
        return self.separator != "," and any(re.fullmatch(r"-?\d+,\d+", cell) for cell in cells)


def read_sheet(path: Path) -> Sheet:
    """A spreadsheet may have saved it since, with another separator and columns of its own."""
    text = read_text(path) if path.exists() else ""
    if not text.strip():
        return Sheet([], [])
    separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    try:
        header, *lines = filter(
            None, csv.reader(io.StringIO(text), delimiter=separator, strict=True)
        )
    except csv.Error as error:
        raise UsageError(f"--csv-file: {path} is not sound CSV: {error}") from error
    if not set(map(_key, header)) >= _OUR_COLUMNS:
        raise UsageError(f"--csv-file: {path} is not a table of samegraph's; name a new file")
    if any(len(line) > len(header) for line in lines):
        raise UsageError(f"--csv-file: a line of {path} has more cells than its header")
    has_mark = path.read_bytes().startswith(
        (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    )
    return Sheet(header, lines, separator, "\ufeff" * has_mark)


def _key(name: str) -> str:
    return name.strip().lower()


def append_lines(added: list[dict[str, Any]], path: Path) -> None:
    """A column that the file lacks is added on the right."""
    with locked(cache_folder("locks") / fingerprint(str(path))):
        sheet, text = read_sheet(path), io.StringIO()
        known = set(map(_key, sheet.header))
        header = sheet.header + [name for name in added[0] if name not in known]
        writer = csv.writer(text, delimiter=sheet.separator)
        writer.writerow(header)
        writer.writerows(line + [""] * (len(header) - len(line)) for line in sheet.lines)
        point = "," if sheet.has_decimal_commas else "."
        for cells in ([line.get(_key(name)) for name in header] for line in added):
            writer.writerow(
                str(x).replace(".", point) if isinstance(x, float) else x for x in cells
            )
        write_atomically(path, sheet.mark + text.getvalue())

"""Files of text, as editors and shells really save them."""

import codecs
from pathlib import Path

from samegraph.errors import UsageError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    """UTF-8, or whatever a byte order mark says, with any line endings."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (at byte {error.start})") from error


def check_format(owner: str, found: object, readable: int) -> None:
    if isinstance(found, bool) or not isinstance(found, int | float):
        raise UsageError(f"{owner} has format {found!r}, which is not a number")
    if found != readable:
        raise UsageError(f"{owner} has format {found}, and this samegraph reads format {readable}")

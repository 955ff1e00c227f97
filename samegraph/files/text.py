"""Reads text files in the encodings that editors, shells and spreadsheets save them in."""

from dataclasses import dataclass
from pathlib import Path

from samegraph.errors import UsageError

# Tried in order if there is no byte order mark. latin-1 round-trips any bytes, so it never fails.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]


@dataclass(frozen=True)
class TextFile:
    """A file's text, and how to write it back as it was saved."""

    text: str
    encoding: str = "utf-8"
    byte_order_mark: bytes = b""

    def encoded(self, text: str) -> bytes:
        """Encode new text with this file's encoding and byte order mark."""
        return self.byte_order_mark + text.encode(self.encoding, "backslashreplace")


def read_text_file(path: Path) -> TextFile:
    """Read a text file, and detect its encoding. Raises `UsageError` if it cannot be read."""
    # Import it late: it is slow to import, and the workers' Pythons lack it.
    from bs4.dammit import UnicodeDammit

    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if not raw:
        return TextFile("")
    found = UnicodeDammit(raw, user_encodings=_ENCODINGS)
    mark = raw[: len(raw) - len(found.markup)]
    return TextFile(found.unicode_markup or "", found.original_encoding or "utf-8", mark)


def read_text(path: Path) -> str:
    """The file's text, with any line endings as newlines."""
    return read_text_file(path).text.replace("\r\n", "\n").replace("\r", "\n")


def check_format(owner: str, found: object, readable: int) -> None:
    """Refuse a file whose format number is not `readable`. `owner` names it in the error."""
    if isinstance(found, bool) or not isinstance(found, int | float):
        raise UsageError(f"{owner} has format {found!r}, which is not a number")
    if found != readable:
        raise UsageError(f"{owner} has format {found}, and this samegraph reads format {readable}")

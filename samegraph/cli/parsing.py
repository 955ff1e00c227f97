"""argparse-dataclass, with errors of one line."""

import argparse
import difflib
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import argparse_dataclass

from samegraph.errors import UsageError


@dataclass(frozen=True)
class ListOptions:
    what: str | None = field(
        default=None,
        metadata={
            "args": ["what"],
            "nargs": "?",
            "type": str,
            "help": "models, backends or devices (default: all three)",
        },
    )


class _Parser(argparse_dataclass.ArgumentParser):
    def add_argument(self, *names: str, **settings: Any) -> Any:
        if settings.get("nargs") == "+":  # a repeated flag adds to its list
            settings |= {"action": "extend", "default": argparse.SUPPRESS}
        return super().add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse(options_class: type, flags: list[str], command: str, about: str, ending: str) -> Any:
    script = Path(sys.argv[0]).name
    program = f"python {script}" if script == "bench.py" else "samegraph"
    parser = _Parser(
        options_class,
        prog=program,
        usage=f"{program} {command} [options]",
        description=about,
        epilog=ending,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # a flag added later would break the scripts that abbreviate
    )
    known = list(parser._option_string_actions)
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        if flag not in known:
            close = difflib.get_close_matches(flag.lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else "see --help"
            raise UsageError(f"unknown flag {flag}; {hint}")
    options, unused = parser.parse_known_args(flags)
    if unused:
        raise UsageError(f"unexpected argument {unused[0]!r}; see --help")
    return options

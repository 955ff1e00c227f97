"""argparse-dataclass, with errors of one line."""

import argparse
import difflib
import sys
from pathlib import Path
from typing import Any, NoReturn

import argparse_dataclass

from samegraph.errors import UsageError


class _Parser(argparse_dataclass.ArgumentParser):
    def add_argument(self, *names: str, **settings: Any) -> Any:
        if settings.get("nargs") == "+":  # a repeated flag adds to its list
            settings["action"] = "extend"
        if not names[0].startswith("-"):
            settings.pop("required", None)
        # The defaults are left to the dataclass, so that a study's values can come before them.
        default = None if settings.get("nargs") == "?" else argparse.SUPPRESS
        return super().add_argument(*names, **settings | {"default": default})

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse(
    options_class: type, flags: list[str], command: str, about: str, ending: str
) -> dict[str, Any]:
    """The options that were given, by name."""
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
    given, unused = argparse.ArgumentParser.parse_known_args(parser, flags)
    if unused:
        raise UsageError(f"unexpected argument {unused[0]!r}; see --help")
    return {name: tuple(x) if isinstance(x, list) else x for name, x in vars(given).items()}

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


def _hint(flag: str, known: list[str]) -> str:
    if flag in ("--tolerance", "--tol", "--rtol", "--atol"):
        return "there is no tolerance to set: each bound follows from the model's own rounding"
    names = [name.lstrip("-") for name in known]
    close = difflib.get_close_matches(flag.lstrip("-"), names, n=1, cutoff=0.7)
    return f"did you mean {known[names.index(close[0])]}?" if close else "see --help"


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
            raise UsageError(f"unknown flag {flag}; {_hint(flag.lower(), known)}")
    given, unused = argparse.ArgumentParser.parse_known_args(parser, flags)
    if unused:
        raise UsageError(f"unexpected argument {unused[0]!r}; see --help")
    return {name: tuple(x) if isinstance(x, list) else x for name, x in vars(given).items()}

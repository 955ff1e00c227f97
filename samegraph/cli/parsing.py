"""Builds a command's argparse parser from its option groups. Errors take one line."""

import argparse
import difflib
import sys
from dataclasses import Field
from pathlib import Path
from typing import Any, NoReturn, get_args

from samegraph.cli.commands import COMMANDS, POSITIONAL
from samegraph.config.option_groups import declared_options, flag_of
from samegraph.errors import UsageError

_EXIT_CODES = """exit codes:
  0 success, 1 a backend failed or nothing was measured,
  2 bad usage or input, 3 undecided, 130 interrupted"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse(name: str, words: list[str], is_named: bool) -> dict[str, Any]:
    """Parse the flags into the options given. Unless `is_named`, `--help` lists all commands."""
    command = COMMANDS[name]
    program = "python bench.py" if Path(sys.argv[0]).name == "bench.py" else "samegraph"
    description = f"{command.summary[0].upper()}{command.summary[1:]}.\n\nexamples:"
    description += "".join(f"\n  {program} {example}" for example in command.examples)
    if not is_named:
        description += "\n\ncommands (each has its own --help; the options below are those of run):"
        description += "".join(f"\n  {key:9}{each.summary}" for key, each in COMMANDS.items())
    parser = _Parser(
        usage=f"{program} {name if is_named else '[COMMAND]'} [options]",
        description=description,
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,  # so that a study's values can precede the defaults
        allow_abbrev=False,  # a flag added later would break the scripts that abbreviate
    )
    for title in dict.fromkeys(group.title for group in command.groups):
        section = parser.add_argument_group(title)
        groups = tuple(group for group in command.groups if group.title == title)
        for key, declared in declared_options(groups).items():
            section.add_argument(key if key in POSITIONAL else flag_of(key), **_argument(declared))
    known = list(parser._option_string_actions)
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        if flag not in known:
            raise UsageError(f"unknown flag {flag}; {_hint(flag.lower(), known)}")
    given, unused = parser.parse_known_args(words)
    if unused:
        raise UsageError(f"unexpected argument {unused[0]!r}; see --help")
    return {key: tuple(x) if isinstance(x, list) else x for key, x in vars(given).items()}


def _argument(declared: Field[Any]) -> dict[str, Any]:
    """The settings of `add_argument` that follow from an option's type."""
    kind, metavar = declared.type, declared.metadata["metavar"]
    settings = {"help": declared.metadata["help"].replace("%", "%%")}
    if kind is bool:
        return settings | {"action": "store_true"}
    if kind == tuple[int, ...]:
        return settings | {"metavar": f"{metavar}[,{metavar}]", "type": _whole_numbers}
    if kind == tuple[str, ...]:
        return settings | {"metavar": metavar, "nargs": "+", "action": "extend"}
    if declared.name in POSITIONAL and declared.default is None:
        return settings | {"metavar": metavar, "nargs": "?"}
    return settings | {"metavar": metavar, "type": (get_args(kind) or [kind])[0]}


def _whole_numbers(typed: str) -> tuple[int, ...]:
    try:
        return tuple(int(word) for word in typed.split(","))
    except ValueError:
        message = f"takes whole numbers such as 1,8,32, not {typed!r}"
        raise argparse.ArgumentTypeError(message) from None


def _hint(flag: str, known: list[str]) -> str:
    if flag in ("--tolerance", "--tol", "--rtol", "--atol"):
        return "there is no tolerance to set: each bound follows from the model's own rounding"
    names = [name.lstrip("-") for name in known]
    close = difflib.get_close_matches(flag.lstrip("-"), names, n=1, cutoff=0.7)
    return f"did you mean {known[names.index(close[0])]}?" if close else "see --help"

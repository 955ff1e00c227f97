"""Picks the command, and turns its outcome into an exit code.

Each command's module is imported only once its flags have been parsed, to keep `--help` instant.
"""

import io
import os
import sys
from importlib import import_module

from samegraph.cli.commands import COMMANDS
from samegraph.cli.old_flags import translated
from samegraph.cli.parsing import parse
from samegraph.config.option_groups import Options
from samegraph.errors import ModelFailure, UsageError
from samegraph.names import choose, printable
from samegraph.privacy import without_credentials
from samegraph.system.interrupts import interrupt_on_signals
from samegraph.version import VERSION
from samegraph.workloads.registry import WORKLOADS


def main(arguments: list[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with interrupt_on_signals():
            code = _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 1
    except (UsageError, ModelFailure, OSError) as error:
        line = without_credentials(" ".join(str(error).splitlines()))
        print(f"error: {printable(line)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        _flush_stdout()
    return code


def _flush_stdout() -> None:
    """Flush now: at exit, a closed pipe would print an error and change the exit code."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        print(f"samegraph {VERSION}")
        return 0
    is_named = bool(arguments) and not arguments[0].startswith("-")
    typed = choose("command", arguments[0], COMMANDS) if is_named else None
    name, words = translated(arguments[1:] if is_named else arguments, typed)
    given = parse(name, words, is_named or name != "run")
    run = import_module(f"samegraph.cli.{COMMANDS[name].module}").run
    # Workloads, the commands that run backends, take the raw flags to merge with a study file's.
    if name in WORKLOADS:
        return int(run(name, given))
    return int(run(Options(COMMANDS[name].groups, given)))

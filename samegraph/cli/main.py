"""Picks the command, and turns its outcome into an exit code.

Each command's module is imported only once its flags have been parsed, to keep `--help` instant.
"""

import io
import os
import sys
from importlib import import_module

from samegraph import __version__
from samegraph.cli.parsing import ListOptions, parse
from samegraph.errors import ModelFailure, UsageError
from samegraph.names import choose, printable
from samegraph.options import DoctorOptions, ExportOptions, RunOptions, VerifyOptions

# Name: options, module, summary.
_COMMANDS: dict[str, tuple[type, str, str]] = {
    "run": (RunOptions, "benchmark", "verify a model on each backend, then time it (the default)"),
    "verify": (VerifyOptions, "benchmark", "run the parity gate alone"),
    "export": (ExportOptions, "export", "write a model as an ONNX file"),
    "list": (ListOptions, "listing", "show the models, backends and devices"),
    "doctor": (DoctorOptions, "doctor", "say what each backend would use, and what is missing"),
}
_EXIT_CODES = """exit codes: 0 all is well; 1 a backend failed, or nothing was measured;
            2 bad usage or input; 130 interrupted"""


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        code = _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 1
    except (UsageError, ModelFailure, OSError) as error:
        print(f"error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        _settle_stdout()
    return code


def _settle_stdout() -> None:
    """Python's own last flush would complain of a closed pipe, and change the exit code."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        print(f"samegraph {__version__}")
        return 0
    name, flags = "run", arguments
    if arguments and not arguments[0].startswith("-"):
        name, flags = choose("command", arguments[0], _COMMANDS), arguments[1:]
    options_class, module, summary = _COMMANDS[name]
    if flags is arguments:
        listed = "\n".join(f"  {command:8}{about[2]}" for command, about in _COMMANDS.items())
        options = parse(options_class, flags, "[COMMAND]", f"commands:\n{listed}", _EXIT_CODES)
    else:
        options = parse(options_class, flags, name, summary, _EXIT_CODES)
    return int(import_module(f"samegraph.cli.{module}").run(options))

"""Picks the command, and turns its outcome into an exit code.

Each command's module is imported only once its flags have been parsed, to keep `--help` instant.
"""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from samegraph import __version__
from samegraph.cli.old_flags import translated
from samegraph.cli.parsing import parse
from samegraph.config import options
from samegraph.errors import ModelFailure, UsageError
from samegraph.names import choose, printable
from samegraph.privacy import without_credentials

# Name: options, module, summary.
_COMMANDS: dict[str, tuple[type, str, str]] = {
    "run": (options.RunOptions, "benchmark", "verify a model on each backend, then time it"),
    "verify": (options.VerifyOptions, "benchmark", "run the parity gate alone"),
    "latency": (options.LatencyOptions, "benchmark", "inference's percentiles and cold start"),
    "profile": (options.ProfileOptions, "benchmark", "time per operator, side by side"),
    "train": (options.TrainOptions, "benchmark", "train on real data, with each backend"),
    "evaluate": (options.EvaluateOptions, "benchmark", "the accuracy of trained weights"),
    "report": (options.ReportOptions, "report", "turn result files into a page, Markdown or CSV"),
    "compare": (options.CompareOptions, "compare", "say what changed between two result files"),
    "export": (options.ExportOptions, "export", "write a model as an ONNX file"),
    "list": (options.ListOptions, "listing", "show the models, backends and devices"),
    "doctor": (options.DoctorOptions, "doctor", "say what each backend would use, or lacks"),
    "install": (options.InstallOptions, "install", "make the backends' environments ahead"),
}
_EXIT_CODES = """exit codes: 0 all is well; 1 a backend failed, or nothing was measured;
            2 bad usage or input; 130 interrupted"""


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with _stopping_as_on_ctrl_c():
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
        _settle_stdout()
    return code


@contextmanager
def _stopping_as_on_ctrl_c() -> Iterator[None]:
    """A scheduler's SIGTERM and a closed terminal's SIGHUP also print and save what is finished."""
    numbers = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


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
    is_named = bool(arguments) and not arguments[0].startswith("-")
    typed = choose("command", arguments[0], _COMMANDS) if is_named else None
    name, flags = translated(arguments[is_named:], typed)
    options_class, module, summary = _COMMANDS[name]
    if not is_named and name == "run":
        listed = "\n".join(f"  {command:9}{about[2]}" for command, about in _COMMANDS.items())
        name, summary = "[COMMAND]", f"commands (the default is run):\n{listed}"
    given = parse(options_class, flags, name, summary, _EXIT_CODES)
    run = import_module(f"samegraph.cli.{module}").run
    may_have_study = issubclass(options_class, options.SweepOptions)
    return int(run(options_class, given) if may_have_study else run(options_class(**given)))

"""The Python API. Keyword arguments are the command's flags, with underscores."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from samegraph.bisection import options as bisection
from samegraph.bisection.command import run_bisection
from samegraph.comparison.command import run_comparison, write_outputs
from samegraph.comparison.options import ALL_GROUPS
from samegraph.config.keywords import parse_keywords
from samegraph.config.option_groups import Options
from samegraph.config.options import StudyOptions
from samegraph.errors import UsageError
from samegraph.models.packing import packed
from samegraph.progress import Progress
from samegraph.reports.bisection import as_text as bisection_as_text
from samegraph.reports.comparison import as_text
from samegraph.reports.text import render
from samegraph.results.files import load_results_file, write_json
from samegraph.results.records import RunResults
from samegraph.study.planning import planned
from samegraph.study.study_file import sweeps_of
from samegraph.study.sweep import execute, start_results
from samegraph.workloads.registry import WORKLOADS

_Path = str | os.PathLike[str]


class Results(RunResults):
    """The results of a run. They are true if the run succeeded; `str` gives their report."""

    def __str__(self) -> str:
        return self.text()

    def text(self, details: bool = False) -> str:
        """The report as text. `details` adds layouts, compile times and GFLOP/s."""
        if self.bisect:
            return bisection_as_text(self)
        return as_text(self) if self.comparison else render(self, details=details)

    def assert_ok(self) -> None:
        """Raise `AssertionError` with the full report, unless the run succeeded."""
        __tracebackhide__ = True  # from pytest
        if not self.ok:
            raise AssertionError(f"{self!r}\n\n{self}")


def benchmark(model: Any, example_inputs: Any = None, **options: Any) -> Results:
    """Verify and time a model: `benchmark("lenet", backends=["pytorch", "mxnet"], rounds=12)`.

    `model` is whatever `--model` takes, or a PyTorch module, which is left as it is. Its
    `example_inputs` are a tensor, a tuple of arguments or a dict of keywords. Lists make a sweep.

    A backend that fails is a row with its reason. Bad options or a bad model raise `ValueError`,
    and a model that cannot be exported raises `RuntimeError`.
    """
    return _execute("run", model, example_inputs, options)


def verify(model: Any, example_inputs: Any = None, **options: Any) -> Results:
    """Run only the parity gate, ignoring cached verdicts: `assert verify(module, inputs)`."""
    return _execute("verify", model, example_inputs, options)


def generate(model: Any, **options: Any) -> Results:
    """Time a language model's prefill and decode: `generate("llama_small", new_tokens=32)`."""
    return _execute("generate", model, None, options)


def train(model: Any, example_inputs: Any = None, **options: Any) -> Results:
    """Train with each backend: `train("lenet", dataset="mnist").rows[0].test_accuracy`."""
    return _execute("train", model, example_inputs, options)


def evaluate(model: Any = None, example_inputs: Any = None, **options: Any) -> Results:
    """Test trained weights: `evaluate(checkpoint="runs/mxnet.safetensors", dataset="mnist")`."""
    return _execute("evaluate", model, example_inputs, options)


def compare(old: _Path, new: _Path | Sequence[_Path], **options: Any) -> Results:
    """Compare two models or two result files: `compare("a.onnx", "b.onnx", threshold="5%")`.

    `new` may be a list of models. The findings are in `comparison`. The results are false after a
    slowdown or a failure, or if the answer is undecided.
    """
    given = parse_keywords(ALL_GROUPS, options | {"old": old, "new": new})
    results, paths = run_comparison(Options(ALL_GROUPS, given), Progress())
    write_outputs(results, paths)
    return Results(**vars(results))


def bisect(model: _Path, **options: Any) -> Results:
    """Find the release that broke a model: `bisect("a.onnx", backends="onnxruntime@1.18..1.32")`.

    The findings are in `bisect`. The results are true if a change was found.
    """
    given = parse_keywords(bisection.ALL_GROUPS, options | {"model": model})
    results, json = run_bisection(Options(bisection.ALL_GROUPS, given), Progress())
    if json:
        write_json(results, json)
    return Results(**vars(results))


def load_results(path: _Path) -> Results:
    """Read a file that `--json` wrote. Raises `ValueError`, with the cause, for any other."""
    return Results(**vars(load_results_file(path)))


def _execute(command: str, model: Any, examples: Any, keywords: dict[str, Any]) -> Results:
    pickled_module = None
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        pickled_module = packed(model, examples)
        model = type(model).__name__
    elif examples is not None:
        raise UsageError("example_inputs go with a PyTorch module; give others as inputs=PATH")
    if model is not None:
        keywords["model"] = model
    sweeps = sweeps_of(command, parse_keywords(WORKLOADS[command].all_groups, keywords))
    if sweeps[0][StudyOptions].dry_run:
        raise UsageError("dry_run is for the command line")
    if keywords.get("details"):
        raise UsageError("details is for the command line; print results.text(details=True)")
    with planned(command, sweeps, pickled_module) as study:
        results = start_results(study, Progress())
        execute(study, results, Progress())
    return Results(**vars(results))

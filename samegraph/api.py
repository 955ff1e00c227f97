"""The Python API. Keyword arguments are the command's flags, with underscores."""

import sys
from typing import Any

from samegraph.config.keywords import as_flags
from samegraph.config.options import (
    EvaluateOptions,
    GateOptions,
    RunOptions,
    TrainOptions,
    VerifyOptions,
)
from samegraph.errors import UsageError
from samegraph.models.packing import packed
from samegraph.progress import Progress
from samegraph.results.records import Results
from samegraph.study.planning import planned
from samegraph.study.study_file import sweeps_of
from samegraph.study.sweep import execute, start_results


def benchmark(model: Any, example_inputs: Any = None, **options: Any) -> Results:
    """Verify and time a model: `benchmark("lenet", backends=["pytorch", "mxnet"], rounds=12)`.

    `model` is whatever `--model` takes, or a PyTorch module, which is left as it is. Its
    `example_inputs` are a tensor, a tuple of arguments or a dict of keywords. Lists make a sweep.

    A backend that fails is a row with its reason. Bad options or a bad model raise `ValueError`,
    and a model that cannot be exported raises `RuntimeError`.
    """
    return _execute(RunOptions, model, example_inputs, options)


def verify(model: Any, example_inputs: Any = None, **options: Any) -> Results:
    """Run the parity gate alone, always afresh: `assert verify(module, torch.randn(2, 16))`."""
    return _execute(VerifyOptions, model, example_inputs, options)


def train(model: Any, example_inputs: Any = None, **options: Any) -> Results:
    """Train with each backend: `train("lenet", dataset="mnist").rows[0].test_accuracy`."""
    return _execute(TrainOptions, model, example_inputs, options)


def evaluate(model: Any = None, example_inputs: Any = None, **options: Any) -> Results:
    """Test trained weights: `evaluate(checkpoint="runs/mxnet.safetensors", dataset="mnist")`."""
    return _execute(EvaluateOptions, model, example_inputs, options)


def _execute(
    kind: type[GateOptions], model: Any, examples: Any, options: dict[str, Any]
) -> Results:
    payload = None
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        payload, model = packed(model, examples), type(model).__name__
    elif examples is not None:
        raise UsageError("example_inputs go with a PyTorch module; give others as inputs=PATH")
    sweeps = sweeps_of(kind, as_flags(kind, options | ({} if model is None else {"model": model})))
    if sweeps[0].dry_run:
        raise UsageError("dry_run is for the command line")
    with planned(sweeps, payload) as study:
        results = start_results(study, Progress())
        execute(study, results, Progress())
    return results

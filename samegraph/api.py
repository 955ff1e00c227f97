"""The Python API. Keyword arguments are the command's flags, with underscores."""

import os
import sys
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any

from samegraph.errors import UsageError
from samegraph.harness.packing import packed
from samegraph.harness.plan import make_plan
from samegraph.harness.run import execute, start_results
from samegraph.options import GateOptions, RunOptions, VerifyOptions
from samegraph.progress import Progress
from samegraph.results import Results


def benchmark(model: Any, example_inputs: Any = None, **options: Any) -> Results:
    """Verify and time a model: `benchmark("lenet", backends=["pytorch", "mxnet"], rounds=12)`.

    `model` is whatever `--model` takes, or a PyTorch module, which is left as it is. Its
    `example_inputs` are a tensor, a tuple of arguments or a dict of keywords.

    A backend that fails is a row with its reason. Bad options or a bad model raise `ValueError`,
    and a model that cannot be exported raises `RuntimeError`.
    """
    return _execute(RunOptions, model, example_inputs, options)


def verify(model: Any, example_inputs: Any = None, **options: Any) -> Results:
    """Run the parity gate alone, always afresh: `assert verify(module, torch.randn(2, 16))`."""
    return _execute(VerifyOptions, model, example_inputs, options)


def _as_flag(kind: type[GateOptions], name: str, value: Any) -> Any:
    """The value as the command line would have parsed it."""
    types = {field.name: field.type for field in fields(kind)}
    if name not in types:
        raise UsageError(f"unknown option {name!r}; choose from {', '.join(types)}")
    wanted: Any = types[name]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, Integral) and not isinstance(value, bool):
        value = float(value) if wanted is float else int(value)
    elif isinstance(value, Mapping) and name in ("python", "shape"):
        value = [f"{key}={_spelt(item)}" for key, item in value.items()]
    if wanted == tuple[str, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, str) for item in items):
            return tuple(items)
    elif isinstance(value, wanted):
        return value
    raise UsageError(f"{name} takes {getattr(wanted, '__name__', wanted)}, not {value!r}")


def _spelt(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _execute(
    kind: type[GateOptions], model: Any, examples: Any, options: dict[str, Any]
) -> Results:
    payload = None
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        payload, model = packed(model, examples), type(model).__name__
    elif examples is not None:
        raise UsageError("example_inputs go with a PyTorch module; give others as inputs=PATH")
    flags = {
        name: _as_flag(kind, name, item) for name, item in (options | {"model": model}).items()
    }
    plan = make_plan(kind(**flags), payload)
    results = start_results(plan)
    execute(plan, results, Progress())
    return results

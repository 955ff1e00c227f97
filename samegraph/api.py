"""The Python API. Keyword arguments are the command's flags, with underscores."""

import os
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any

from samegraph.errors import UsageError
from samegraph.harness.plan import make_plan
from samegraph.harness.run import execute, start_results
from samegraph.options import RunOptions, VerifyOptions
from samegraph.progress import Progress
from samegraph.results import Results


def benchmark(model: str, **options: Any) -> Results:
    """Verify and time a model: `benchmark("lenet", backends=["pytorch", "mxnet"], rounds=12)`.

    A backend that fails is a row with its reason. Bad options raise `ValueError`, and a model
    that cannot be exported raises `RuntimeError`.
    """
    return _execute(RunOptions, options | {"model": model})


def verify(model: str, **options: Any) -> Results:
    """Run the parity gate alone, always afresh: `assert verify("lenet").ok`."""
    return _execute(VerifyOptions, options | {"model": model})


def _as_flag(kind: type[VerifyOptions], name: str, value: Any) -> Any:
    """The value as the command line would have parsed it."""
    types = {field.name: field.type for field in fields(kind)}
    if name not in types:
        raise UsageError(f"unknown option {name!r}; choose from {', '.join(types)}")
    wanted: Any = types[name]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, Integral) and not isinstance(value, bool):
        value = float(value) if wanted is float else int(value)
    elif isinstance(value, Mapping) and name == "python":
        value = [f"{framework}={path}" for framework, path in value.items()]
    if wanted == tuple[str, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, str) for item in items):
            return tuple(items)
    elif isinstance(value, wanted):
        return value
    raise UsageError(f"{name} takes {getattr(wanted, '__name__', wanted)}, not {value!r}")


def _execute(kind: type[VerifyOptions], options: dict[str, Any]) -> Results:
    plan = make_plan(kind(**{name: _as_flag(kind, name, item) for name, item in options.items()}))
    results = start_results(plan)
    execute(plan, results, Progress())
    return results

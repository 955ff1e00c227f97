"""The Python API. Keyword arguments are the command's flags, with underscores."""

import os
from collections.abc import Mapping
from typing import Any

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
    return _execute(RunOptions(model=model, **_as_flags(options)))


def verify(model: str, **options: Any) -> Results:
    """Run the parity gate alone, always afresh: `assert verify("lenet").ok`."""
    return _execute(VerifyOptions(model=model, **_as_flags(options)))


def _as_flags(options: dict[str, Any]) -> dict[str, Any]:
    flags = dict(options)
    if isinstance(flags.get("python"), Mapping):
        flags["python"] = [f"{name}={os.fspath(path)}" for name, path in flags["python"].items()]
    for name in {"backends", "python"} & set(flags):
        flags[name] = (flags[name],) if isinstance(flags[name], str) else tuple(flags[name])
    return flags


def _execute(options: VerifyOptions) -> Results:
    plan = make_plan(options)
    results = start_results(plan)
    execute(plan, results, Progress())
    return results

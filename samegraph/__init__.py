"""One network, proven identical across deep-learning frameworks, and timed with error bars."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samegraph.api import benchmark, evaluate, train, verify
    from samegraph.results.files import load_results
    from samegraph.results.records import Parity, Phase, Results, Row

__version__ = "0.1.0"
__all__ = [
    "Parity",
    "Phase",
    "Results",
    "Row",
    "benchmark",
    "evaluate",
    "load_results",
    "train",
    "verify",
]

_HOMES = dict.fromkeys(("benchmark", "evaluate", "train", "verify"), "api")
_HOMES["load_results"] = "results.files"

# In a checkout the plug-in folders lie beside this package; an install has them inside it.
if not (Path(__file__).parent / "zoo").is_dir():
    __path__.append(str(Path(__file__).resolve().parent.parent))


def __getattr__(name: str) -> Any:
    # Lazy, because workers import this package in environments without its dependencies.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"samegraph.{_HOMES.get(name, 'results')}"), name)

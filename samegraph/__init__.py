"""One network, proven identical across deep-learning frameworks, and timed with error bars."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samegraph.version import VERSION

if TYPE_CHECKING:
    from samegraph.api import (
        Results,
        benchmark,
        bisect,
        compare,
        evaluate,
        generate,
        load_results,
        train,
        verify,
    )
    from samegraph.results.records import Parity, Phase, Row

__version__ = VERSION
_RECORDS = ("Parity", "Phase", "Row")
__all__ = ["Parity", "Phase", "Results", "Row", "benchmark", "bisect"]
__all__ += ["compare", "evaluate", "generate", "load_results", "train", "verify"]

# In a checkout, add the repository's root to the package's path: the plug-in folders lie there,
# whereas an install has them inside the package.
if not (Path(__file__).parent / "zoo").is_dir():
    __path__.append(str(Path(__file__).resolve().parent.parent))


def __getattr__(name: str) -> Any:
    # Import the API on first use: workers import this package without its dependencies.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "samegraph.results.records" if name in _RECORDS else "samegraph.api"
    return getattr(import_module(module), name)

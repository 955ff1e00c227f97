"""samegraph's own backends, as the folders in `runners` declare them."""

from samegraph.backends.definition import Backend, ReleaseSeries
from samegraph.environments.recipes import Framework
from samegraph.plugins import load_plugin

# Load it by name, since samegraph never imports a plug-in folder directly.
_declared = load_plugin("runners.catalogue")
BACKENDS: dict[str, Backend] = _declared.BACKENDS
"""The built-in backends, by name."""
SERIES: dict[str, ReleaseSeries] = _declared.SERIES
"""The releases that `NAME@VERSION` can install, by the name of the framework."""
REFERENCE: Framework = _declared.REFERENCE
"""The framework of the worker that exports models and computes the float64 reference results."""
LOADER: Framework = _declared.LOADER
"""The framework of the data loader's worker."""
ALL = ("pytorch", "tensorflow", "mxnet", "onnxruntime")
"""What `--backends all` means."""

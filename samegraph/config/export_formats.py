"""The frameworks that `export --to` writes a model for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportFormat:
    """One value of `--to`.

    Its plug-ins are `converters/NAME/exporting.py`, which writes the files, and
    `runners/NAME/exported.py`, which loads them. `samegraph.exporting.contracts` describes both.
    """

    title: str
    """The framework's name in messages."""
    backend: str
    """The backend that must pass the parity gate first, and whose worker writes the files."""
    uses_safetensors: bool = False


EXPORT_FORMATS = {
    "pytorch": ExportFormat("PyTorch", "pytorch+graph", uses_safetensors=True),
    "tensorflow": ExportFormat("TensorFlow", "tensorflow"),
    "keras": ExportFormat("Keras", "keras+tensorflow"),
    "jax": ExportFormat("JAX", "jax", uses_safetensors=True),
    "mxnet": ExportFormat("MXNet", "mxnet"),
}

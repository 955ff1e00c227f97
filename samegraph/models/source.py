"""Gets a model as an ONNX file, by opening, downloading or exporting it."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from samegraph.backends.contracts import ModuleInfo, TrainMode
from samegraph.config.model_spec import ModelSpec
from samegraph.errors import BadModel, UsageError
from samegraph.graph.model import Arrays
from samegraph.graph.store import load_arrays
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.zoo_cache import ZooCache
from samegraph.onnx_io.file import OnnxFile, external_locations, gathered, open_onnx
from samegraph.onnx_io.inputs import Declared, Inputs, ShapeRequest, declared_inputs


def at_its_commit(spec: ModelSpec, reference: ReferenceClient) -> ModelSpec:
    """Pin a model from the Hub, so that every worker loads the same files."""
    if not spec.is_on_the_hub:
        return spec
    return replace(spec, revision=reference.rpc(f"Loading {spec.name}").hub_commit(spec))


class ModelSource:
    """Only the zoo's exports are cached: a user's module may depend on anything."""

    def __init__(self, spec: ModelSpec, reference: ReferenceClient, scratch: Path) -> None:
        self.spec = at_its_commit(spec, reference)
        self._reference, self._scratch = reference, scratch
        self.needs_export = spec.is_module and spec.kind != "zoo"

    @cached_property
    def info(self) -> ModuleInfo:
        """Of a module that is not the zoo's."""
        return self._reference.rpc().module_info(self.spec) if self.needs_export else ModuleInfo()

    def weight_names(self) -> list[str]:
        """Of every tensor that the model stores, also those that its graph does not read."""
        if self.needs_export:
            return self.info.weight_names
        return [tensor.name for tensor in self._file.model.graph.initializer]

    @cached_property
    def _file(self) -> OnnxFile:
        if self.spec.kind == "zoo":
            return open_onnx(ZooCache(self.spec, self._reference).onnx())
        if self.spec.kind == "onnx":
            return gathered(open_onnx(Path(self.spec.location)), self._scratch)
        path = self._download(self.spec.member)
        for location in external_locations(path):
            self._download(str(Path(self.spec.member).parent / location))
        return gathered(open_onnx(path), self._scratch)

    def _download(self, file: str) -> Path:
        return Path(self._reference.rpc(f"Downloading {file}").download(self.spec, file))

    @cached_property
    def examples(self) -> Arrays:
        """The inputs that came with a module."""
        if not self.needs_export:
            return {}
        service = self._reference.rpc(f"Loading {self.spec.name}")
        return load_arrays(service.store_examples(self.spec, str(self._scratch)), self._scratch)

    def declared(self, request: ShapeRequest, given: Arrays) -> dict[str, Declared]:
        """A module that came without examples has the inputs that the flags speak of."""
        if not self.needs_export:
            try:
                return declared_inputs(self._file.model.graph)
            except BadModel as error:
                raise BadModel(f"{self.spec.name}: {error}") from error
        examples = (
            self.examples
            or given
            or {
                name or "input": np.broadcast_to(np.float32(0), (1,) * len(shape))
                for name, shape in request.shapes.items()
            }
        )
        if not examples:
            raise UsageError(
                f"{self.spec.name} has no example inputs: return them with the module, or add"
                " --shape 2x3x224x224 or --inputs"
            )
        firsts = [array.shape[0] for array in examples.values() if array.ndim]
        return {
            name: Declared(
                tuple(
                    "batch"
                    if axis == 0 and size == firsts[0]
                    else f"{_alike(name, examples)}[{axis}]"
                    for axis, size in enumerate(array.shape)
                ),
                "float32" if array.dtype.kind == "f" else array.dtype.name,
                array.shape,
            )
            for name, array in examples.items()
        }

    def onnx(
        self, inputs: Inputs, name: str, training: bool = False
    ) -> tuple[OnnxFile, list[str] | None]:
        """The file, and for a module the names of the weights that train.

        With `training`, a module is exported as its own `train()` defines it.
        """
        if not self.needs_export:
            return self._file, None
        path = self._scratch / name
        service = self._reference.rpc(
            f"Exporting {self.spec.name}{' in train()' if training else ''}"
        )
        trained = service.export_module(self.spec, inputs.types, str(path), training)
        return open_onnx(path), trained

    def train_mode(self, inputs: Inputs) -> TrainMode:
        """What the module does in `train()`."""
        doing = f"Running {self.spec.name} in train()"
        return self._reference.rpc(doing).inspect_training(self.spec, inputs.types)

    def weights(self, names: list[str]) -> Arrays:
        """These parameters and buffers of the module."""
        index = self._reference.rpc().store_weights(self.spec, names, str(self._scratch))
        return load_arrays(index, self._scratch)


def _alike(name: str, examples: Arrays) -> str:
    """Token ids and their mask have one shape, and keep it when one of them is given another."""
    is_whole = {key for key, array in examples.items() if array.dtype.kind != "f"}
    same = (
        key for key in examples if key in is_whole and examples[key].shape == examples[name].shape
    )
    return next(same) if name in is_whole else name


def with_stored_module(spec: ModelSpec, pickled_module: bytes | None, scratch: Path) -> ModelSpec:
    """A module that the Python API was given reaches the workers through a file."""
    if pickled_module is None:
        return spec
    (scratch / "module").write_bytes(pickled_module)
    return replace(spec, location=str(scratch / "module"))

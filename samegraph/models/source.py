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
from samegraph.models.size_check import ModelSize
from samegraph.models.zoo_cache import ZooCache
from samegraph.onnx_io.file import (
    OnnxFile,
    external_locations,
    open_onnx,
    stored_precision,
    weight_counts,
    with_symlinks_copied,
)
from samegraph.onnx_io.inputs import Declared, Inputs, ShapeRequest, declared_inputs
from samegraph.run_config import RunConfig


class ModelSource:
    """Provides a model's ONNX file, inputs and weights, wherever the model comes from.

    Only the zoo's exports are cached: a user's module may depend on anything.
    """

    def __init__(self, spec: ModelSpec, reference: ReferenceClient, scratch: Path) -> None:
        # Pin a Hub model's commit, so that every worker loads the same files.
        if spec.is_on_the_hub:
            spec = replace(spec, revision=reference.rpc(f"Loading {spec.name}").hub_commit(spec))
        self.spec = spec
        self._reference, self._scratch = reference, scratch
        self.needs_export = spec.is_module and spec.kind != "zoo"
        """Whether it is a PyTorch module to export in this run. The zoo's exports are cached."""

    @cached_property
    def info(self) -> ModuleInfo:
        """What the reference reports about the module. Empty for an ONNX file and for the zoo."""
        return self._reference.rpc().module_info(self.spec) if self.needs_export else ModuleInfo()

    def weight_names(self) -> list[str]:
        """The names of all tensors that the model stores, even those its graph does not read."""
        if self.needs_export:
            return self.info.weight_names
        return [tensor.name for tensor in self.file.model.graph.initializer]

    @cached_property
    def file(self) -> OnnxFile:
        """The ONNX file of a model that needs no export in this run."""
        if self.spec.kind == "zoo":
            return open_onnx(ZooCache(self.spec, self._reference).onnx())
        if self.spec.kind == "onnx":
            return with_symlinks_copied(open_onnx(Path(self.spec.location)), self._scratch)
        # What remains is an ONNX file on the Hub. `member` is its path in the repository.
        path = self._download(self.spec.member)
        for location in external_locations(path):
            self._download(str(Path(self.spec.member).parent / location))
        return with_symlinks_copied(open_onnx(path), self._scratch)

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
        """The model's inputs, with their types and free dimensions.

        A module without examples takes them from `--inputs`, or else from `--shape`.
        """
        if not self.needs_export:
            try:
                return declared_inputs(self.file.model.graph)
            except BadModel as error:
                raise BadModel(f"{self.spec.name}: {error}") from error
        examples = self.examples or given
        # Placeholders give only each input's number of axes. `request` gives the sizes later.
        examples = examples or {
            name or "input": np.broadcast_to(np.float32(0), (1,) * len(shape))
            for name, shape in request.shapes.items()
        }
        if not examples:
            raise UsageError(
                f"{self.spec.name} has no example inputs: return them with the module, or add"
                " --shape 2x3x224x224 or --inputs"
            )
        # Take the first axis as the batch wherever its size equals that of the first input.
        firsts = [array.shape[0] for array in examples.values() if array.ndim]
        declared = {}
        for name, array in examples.items():
            owner = _dimension_owner(name, examples)
            dimensions = [f"{owner}[{axis}]" for axis in range(array.ndim)]
            if array.ndim and array.shape[0] == firsts[0]:
                dimensions[0] = "batch"
            dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
            declared[name] = Declared(tuple(dimensions), dtype, array.shape)
        return declared

    def onnx(
        self, inputs: Inputs, name: str, training: bool = False
    ) -> tuple[OnnxFile, list[str] | None]:
        """Open or export the ONNX file. For a module, also name its trainable weights.

        With `training`, a module is exported as its own `train()` defines it.
        """
        if not self.needs_export:
            return self.file, None
        path = self._scratch / name
        doing = f"Exporting {self.spec.name}{' in train()' if training else ''}"
        service = self._reference.rpc(doing)
        trained = service.export_module(self.spec, inputs.types, str(path), training)
        return open_onnx(path), trained

    def output_names(self, inputs: Inputs) -> list[str]:
        """The names of a module's outputs."""
        return self._reference.rpc().output_names(self.spec, inputs.types)

    def train_mode(self, inputs: Inputs) -> TrainMode:
        """What the module does in `train()`."""
        doing = f"Running {self.spec.name} in train()"
        return self._reference.rpc(doing).inspect_training(self.spec, inputs.types)

    def weights(self, names: list[str]) -> Arrays:
        """Fetch these parameters and buffers of the module."""
        index = self._reference.rpc().store_weights(self.spec, names, str(self._scratch))
        return load_arrays(index, self._scratch)


def _dimension_owner(name: str, examples: Arrays) -> str:
    """The input that this one's free dimensions are named after.

    Integer inputs of one shape, such as token ids and their mask, are resized together.
    """
    if examples[name].dtype.kind == "f":
        return name
    shape = examples[name].shape
    return next(key for key, x in examples.items() if x.dtype.kind != "f" and x.shape == shape)


def size_of(*files: OnnxFile) -> ModelSize:
    """The size of a model that is stored in these files."""
    counts = [count for file in files for count in weight_counts(file)]
    if stored_precision(files[0]) in (None, "fp64"):
        return ModelSize(sum(counts))
    file_bytes = sum(path.stat().st_size for file in files for path in file.paths)
    return ModelSize(sum(counts), file_bytes, max(counts, default=0))


def size_before_download(spec: ModelSpec, reference: ReferenceClient) -> ModelSize:
    """The size of a transformers model, from its configuration alone."""
    count = reference.rpc(f"Reading the size of {spec.name}").parameter_count(spec)
    return ModelSize(count, needs_export=True)


def source_of(config: RunConfig, reference: ReferenceClient, scratch: Path) -> ModelSource:
    """The source of a run's model. The Python API's module goes into a file for the workers."""
    spec = config.model
    if config.pickled_module is not None:
        (scratch / "module").write_bytes(config.pickled_module)
        spec = replace(spec, location=str(scratch / "module"))
    return ModelSource(spec, reference, scratch)

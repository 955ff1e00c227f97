"""Prepares a user's model, with the shapes and values that they gave.

A module is a PyTorch module, which the reference's worker exports to ONNX. `ModelSource` (the
`source`) supplies the ONNX file either way.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from samegraph.enums import Mode
from samegraph.errors import BadModel, ExportFailure, ModelFailure, Unsupported, UsageError
from samegraph.files.cache import cached_file_digest
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.shapes import format_shape
from samegraph.graph.store import load_graph, refer_to_mapped, save_arrays, save_graph
from samegraph.ipc.model_ref import ModelRef
from samegraph.models.graph_warnings import batch_axis_warnings, batch_norm_warnings
from samegraph.models.prepared_model import MANY_ACTIVATIONS, PreparedModel, reference_batch_size
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.size_check import check_size
from samegraph.models.source import size_before_download, size_of, source_of
from samegraph.models.train_mode import check_modes_agree, loss_for, module_only_graph, obstacle_in
from samegraph.models.user_inputs import UserInputs, read_recordings
from samegraph.onnx_io.file import OnnxFile, quantised_product_count, stored_precision
from samegraph.onnx_io.from_onnx import TrialImport, bare_graph, read_onnx, try_import
from samegraph.onnx_io.inputs import (
    Declared,
    Inputs,
    ShapeRequest,
    resolve,
)
from samegraph.onnx_io.size_search import fitting_inputs, guess_warnings, with_guesses_named
from samegraph.run_config import RunConfig
from samegraph.system.limits import available_memory

_Read = tuple[OnnxFile, Graph, Path]
"""An ONNX file, its canonical graph, and the path where that graph is saved."""


class UserModel:
    """Builds the `PreparedModel` of a user's model."""

    def __init__(
        self,
        config: RunConfig,
        reference: ReferenceClient,
        scratch: Path,
        like: dict[str, Declared] | None = None,
    ) -> None:
        """Read the recordings, load the model, and fix the shape of each input.

        `like` are the inputs of the model that `--against` compares this one with. Their fixed
        sizes fill in any dimensions that are unset here.
        """
        self._config, self._reference, self._scratch = config, reference, scratch
        self._proto = onnx.GraphProto()
        """The graph of its ONNX file. It stays empty for a module that cannot be exported."""
        # Read the recordings first, so that a bad file is reported before a module is loaded.
        recordings = read_recordings(config)
        source = self._source = source_of(config, reference, scratch)
        if source.spec.kind == "hf":
            check_size(config, size_before_download(source.spec, reference))
        self._user_inputs = UserInputs(config, source, recordings, like, reference, scratch)
        self._inputs = self._user_inputs.resolved()

    def prepared(self) -> PreparedModel:
        """Export or read the model, and build its graph for each mode."""
        try:
            prepared = self._from_onnx()
        except ModelFailure as error:
            if self._config.against or not isinstance(error.__cause__, ExportFailure):
                raise
            prepared = self._without_export(_without_log(error.__cause__))
        # An export without a canonical graph may have outputs whose shapes no loss can rely on.
        has_loss = not (prepared.graph.unsupported_reason and prepared.ref.file)
        if Mode.TRAIN in self._config.modes and self._source.needs_export and has_loss:
            try:
                prepared.in_training = self._in_training(prepared)
            except BadModel as error:
                prepared.training_failure = str(error)
        return prepared

    def _without_export(self, reason: str) -> PreparedModel:
        """Prepare a module that only PyTorch can run. Its graph has only inputs and outputs."""
        inputs, path = self._inputs, self._scratch / "unexported.json"
        outputs = tuple(self._source.output_names(inputs))
        # The graph's digest must cover the module, so it holds the hash of the code.
        code = {"code": np.frombuffer((self._source.info.code or "").encode(), np.uint8)}
        graph = Graph(
            (), inputs.types, tuple(inputs.types), outputs, code, unsupported_reason=reason
        )
        save_graph(graph, path)
        given = self._user_inputs.values(self._proto, inputs, graph)
        if self._user_inputs.outputs:
            raise UsageError(f"--expect cannot be checked without an export. {reason}")
        index = save_arrays(given.arrays, self._scratch)
        ref = ModelRef(self._source.spec, None, str(self._scratch), index, fixed=given.fixed)
        return PreparedModel(
            path,
            inputs.batch_size,
            ref,
            lambda: (path, ref),
            identity=None,
            shapes={name: list(kind.shape) for name, kind in inputs.types.items()},
            input_values=given.shown,
            info=self._source.info,
            weight_names=self._source.weight_names(),
            samples=self._user_inputs.all_samples(graph, given),
        )

    def _from_onnx(self) -> PreparedModel:
        """Prepare the model from its file or its export."""
        config, usual = self._config, self._inputs
        file, graph, path = self._read_at_fitting_sizes()
        self.file, self._proto, inputs = file, file.model.graph, self._inputs
        given = self._user_inputs.values(self._proto, inputs, graph)
        self._fed = given.arrays
        ref = ModelRef(
            self._source.spec,
            None if config.model.kind == "zoo" else str(file.path),
            str(self._scratch),
            save_arrays(given.arrays, self._scratch),
            save_arrays(self._user_inputs.expected(graph), self._scratch),
            fixed=given.fixed,
            quantised_products=quantised_product_count(file.model),
        )
        file_hash = cached_file_digest(file.path)
        return PreparedModel(
            path,
            inputs.batch_size,
            ref,
            partial(self._for_reference, graph, path, ref, self._read),
            identity=None if config.model.is_code else (file_hash, ref.inputs, ref.outputs),
            shapes={name: list(kind.shape) for name, kind in inputs.types.items()},
            input_values=given.shown,
            stored_precision=None if config.model.is_module else stored_precision(file),
            info=self._source.info,
            weight_names=self._source.weight_names(),
            warnings=guess_warnings(usual, inputs) + batch_axis_warnings(graph, inputs.batch_size),
            training_warnings=[] if config.model.is_module else batch_norm_warnings(graph),
            samples=self._user_inputs.all_samples(graph, given),
            file_hash=None if config.model.is_module else file_hash,
            file_bytes=None
            if config.model.is_module
            else sum(x.stat().st_size for x in file.paths),
        )

    def _in_training(self, usual: PreparedModel) -> PreparedModel | None:
        """Prepare the module as it runs in `train()`. None if the `usual` export covers that.

        The `usual` export is made in `eval()`. If `train()` differs, the module is exported again.
        An obstacle is a reason why no export can match `train()`: the result is then a graph
        without nodes, for PyTorch to run the module itself.
        """
        mode = self._source.train_mode(self._inputs)
        ref = replace(usual.ref, outputs={}, in_train_mode=True, is_random=mode.is_random)
        prepared = usual
        obstacle = usual.graph.unsupported_reason or mode.obstacle
        if mode.differs and not obstacle:
            read = partial(self._read, training=True, loss=loss_for(mode, usual.graph))
            try:
                file, graph, path = read(self._inputs)
                ref = replace(ref, file=str(file.path))
                shrink = partial(self._for_reference, graph, path, ref, read)
                prepared = replace(usual, path=path, ref=ref, shrink=shrink)
            except (BadModel, ModelFailure) as error:
                obstacle = _without_log(error)
        if obstacle := obstacle or obstacle_in(prepared, mode, self._reference):
            alone = self._scratch / "module-only.json"
            save_graph(module_only_graph(mode, usual.graph, self._source, obstacle), alone)
            prepared = replace(usual, path=alone, ref=ref, shrink=lambda: (alone, ref))
        if prepared is usual:
            return None
        check_modes_agree(self._config, usual, prepared.graph, self._proto)
        return prepared

    def _read_at_fitting_sizes(self) -> _Read:
        """Read the model. If its nodes do not accept the sizes that were guessed, try others."""
        if not self._inputs.guesses:
            return self._read(self._inputs)
        try:
            read = self._read(self._inputs)
        except BadModel as error:
            if not self._guess_again():
                raise BadModel(with_guesses_named(str(error), self._inputs)) from error
            return self._read(self._inputs)
        # An unsupported node may have ended the import before the node that does not fit.
        if read[1].unsupported_reason and self._guess_again():
            return self._read(self._inputs)
        return read

    def _guess_again(self) -> bool:
        """Look for other sizes at which every node is valid, and tell whether any were adopted."""
        file, _ = self._source.onnx(self._inputs, "")

        def tried(inputs: Inputs) -> TrialImport:
            return try_import(file, inputs, self._known_values(file, inputs))

        try:
            found = fitting_inputs(self._inputs, self._user_inputs.resolved, tried)
        except (BadModel, Unsupported):  # the file as a whole cannot be read
            return False
        if found is None or found is self._inputs:
            return False
        self._inputs = found
        return True

    def _known_values(self, file: OnnxFile, inputs: Inputs) -> Arrays:
        """The values of the inputs that are the same in every batch."""
        given = self._user_inputs.values(file.model.graph, inputs, bare_graph(file, inputs))
        return {name: given.arrays[name] for name in given.fixed}

    def _read(self, inputs: Inputs, training: bool = False, loss: str | None = None) -> _Read:
        """Export or open the ONNX file at these shapes, and save its canonical graph."""
        for name, kind in inputs.types.items():
            if kind.size * np.dtype(kind.dtype).itemsize > available_memory():
                shape = format_shape(kind.shape)
                raise UsageError(f"the input {name}, {shape}, does not fit in memory")
        stem = f"{'training' if training else 'batch'}-{inputs.batch_size}"
        file, trained = self._source.onnx(inputs, f"{stem}.onnx", training)
        # An `hf:` model was checked before its download, and another batch has the same weights.
        if self._config.model.kind != "hf" and inputs is self._inputs:
            check_size(self._config, replace(size_of(file), frozen_count=_frozen(file, trained)))
        self._reference.progress.step(f"Normalising {self._config.model.name}")
        known = self._known_values(file, inputs)
        graph = read_onnx(file, inputs, trained, loss or self._config.model.loss, known=known)
        # Where the file runs and the graph does not, the graph's digest must cover the file.
        if graph.unsupported_reason or graph.stored_dtypes:
            digests = np.frombuffer("".join(map(cached_file_digest, file.paths)).encode(), np.uint8)
            graph = replace(graph, weights=graph.weights | {"files": digests})
        path = self._scratch / f"{stem}.json"
        save_graph(replace(graph, weights=refer_to_mapped(graph.weights, self._scratch)), path)
        # The loaded graph's weights are memory-mapped.
        return file, load_graph(path), path

    def _for_reference(
        self, large: Graph, large_path: Path, ref: ModelRef, read: Callable[[Inputs], _Read]
    ) -> tuple[Path, ModelRef]:
        """The graph for the reference to evaluate, and the `ModelRef` that goes with it.

        That is the graph at a smaller batch, if the timed graph, `large`, has many activations and
        its samples do not affect each other. Otherwise it is `large` itself.
        """
        inputs = self._inputs
        whole = large_path, ref
        small = reference_batch_size(inputs.batch_size)
        is_heavy = large.activation_count > MANY_ACTIVATIONS and small < inputs.batch_size
        is_batched = all(x.shape[:1] == (inputs.batch_size,) for x in self._fed.values())
        # The user's recordings are always checked in full.
        is_recorded = self._user_inputs.recorded or self._user_inputs.outputs
        if is_recorded or not (is_heavy and inputs.has_free_batch and is_batched):
            return whole
        shapes = {name: (small, *kind.shape[1:]) for name, kind in inputs.types.items()}
        try:
            file, graph, path = read(
                resolve(self._user_inputs.declared, ShapeRequest(small, shapes))
            )
        except UsageError:
            return whole
        if not _grows_by_batch(graph, large, small, inputs.batch_size):
            return whole
        service = self._reference.rpc("Looking for a smaller batch")
        if not service.samples_are_independent(str(path), str(large_path)):
            return whole
        index = save_arrays({name: x[:small] for name, x in self._fed.items()}, self._scratch)
        return path, replace(ref, file=ref.file and str(file.path), inputs=index)


def _frozen(file: OnnxFile, trained: list[str] | None) -> int:
    """The number of stored values that a module does not train. Any other file trains them all."""
    stored = file.model.graph.initializer
    return 0 if trained is None else sum(math.prod(x.dims) for x in stored if x.name not in trained)


def _without_log(error: BaseException) -> str:
    """A worker's message, without the pointer to the log at its end."""
    return str(error).partition("; see ")[0]


def _grows_by_batch(few: Graph, many: Graph, small: int, large: int) -> bool:
    """Whether two graphs differ only in batch size, which is every input's and output's axis 0."""
    norms = [[node.output for node in x.nodes_of("BatchNormalization")] for x in (few, many)]
    if norms[0] != norms[1] or (few.parameters, few.inputs) != (many.parameters, many.inputs):
        return False
    names = few.model_inputs + few.model_outputs
    shapes = [(few.types[name].shape, many.types[name].shape) for name in names]
    return all(a[:1] == (small,) and b == (large, *a[1:]) for a, b in shapes)

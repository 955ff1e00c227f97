"""Prepares a user's model, with the shapes and values that they gave.

A recording is a file of saved tensors, from `--inputs` or `--expect`.

A module is a PyTorch module, which the reference's worker exports to ONNX. Its examples are the
example inputs that came with it. `ModelSource` (the `source`) supplies the ONNX file either way.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from samegraph.enums import Mode
from samegraph.errors import BadModel, ExportFailure, ModelFailure, Unsupported, UsageError
from samegraph.files.cache import file_digest
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.shapes import format_shape
from samegraph.graph.store import save_arrays, save_graph
from samegraph.ipc.model_ref import ModelRef
from samegraph.models.given_inputs import GivenInputs, given_inputs
from samegraph.models.graph_warnings import batch_axis_warnings, batch_norm_warnings
from samegraph.models.prepared_model import MANY_ACTIVATIONS, PreparedModel, reference_batch_size
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.source import ModelSource
from samegraph.models.texts import tokenised
from samegraph.models.train_mode import check_modes_agree, loss_for, module_only_graph, obstacle_in
from samegraph.onnx_io.file import OnnxFile, quantised_product_count, stored_precision
from samegraph.onnx_io.from_onnx import TrialImport, bare_graph, read_onnx, try_import
from samegraph.onnx_io.inputs import (
    Declared,
    Inputs,
    ShapeRequest,
    batch_name,
    resolve,
    with_fixed_sizes,
)
from samegraph.onnx_io.recorded import as_type, by_name, has_outputs, read_recording
from samegraph.onnx_io.size_search import fitting_inputs, guess_warnings, with_guesses_named
from samegraph.run_config import RunConfig
from samegraph.system.limits import available_memory

_Read = tuple[OnnxFile, Graph, Path]
"""An ONNX file, its canonical graph, and the path where that graph is saved."""
# With no --batch-size, up to the first number of samples make one batch. More make batches of the
# second.
_LARGEST_WHOLE_BATCH, _BATCH_OF_MANY = 32, 8


class UserModel:
    """Resolves the input shapes of a user's model, and builds its `PreparedModel`."""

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
        self._is_code = config.model.kind in ("python", "object")
        # Read the recordings (the arrays of --inputs and --expect) first, so that a bad file is
        # reported before the slow loading of a module.
        recording = []
        if config.inputs and not config.has_text_inputs:
            recording = read_recording("--inputs", config.inputs, "input")
        expect = config.expect
        if not expect and config.inputs and has_outputs(config.inputs):
            expect = config.inputs
        self._outputs = read_recording("--expect", expect, "output") if expect else []
        spec = config.model
        if config.pickled_module is not None:  # workers load the Python API's module from a file
            (scratch / "module").write_bytes(config.pickled_module)
            spec = replace(spec, location=str(scratch / "module"))
        source = self._source = ModelSource(spec, reference, scratch)
        request = ShapeRequest(config.settings.batch_size, config.shapes)
        # A module declares no shapes. If nothing else gives them, use the other model's.
        if like and source.needs_export and not (source.examples or config.shapes or recording):
            shapes = {name: kind.shape for name, kind in resolve(like, request).types.items()}
            request = ShapeRequest(None, shapes)
            config = replace(config, shapes=shapes)
        if config.has_text_inputs:
            recording = tokenised(config, source, source.declared(request, {}), reference, scratch)
        named = {each.name or f"input_{n}": each.array for n, each in enumerate(recording)}
        self._declared = source.declared(request, named)
        self._given = by_name("--inputs", recording, self._declared, "input") if recording else {}
        self._samples: Arrays = {}
        if (config.takes_many_batches or config.has_text_inputs) and not self._outputs:
            self._keep_first_batch()
        if like and not (self._given or config.shapes or config.settings.batch_size):
            self._declared = with_fixed_sizes(self._declared, like)
        # Expected outputs mean nothing for random inputs, so each input needs a value. Without
        # --inputs, the examples that came with the user's own code may supply them.
        missing = [x for x in self._declared if x not in self._given | config.input_values]
        if self._outputs and missing and (config.inputs or not (self._is_code and source.examples)):
            raise UsageError(f"--expect needs the inputs that gave it; {missing[0]} is missing")
        for name, array in self._given.items():
            if config.shapes.get(name, array.shape) != array.shape:
                shape = format_shape(array.shape)
                raise UsageError(f"--inputs has {name} as {shape}, unlike --shape")
        shapes = config.shapes | {name: array.shape for name, array in self._given.items()}
        self._request = ShapeRequest(config.settings.batch_size, shapes, config.usual_batch)
        self._inputs = resolve(self._declared, self._request)

    def _keep_first_batch(self) -> None:
        """If the recorded inputs have more samples than a batch, set all of them aside."""
        config = self._config
        counts = {len(array) if array.ndim else 0 for array in self._given.values()}
        declared = [self._declared[name] for name in self._given]
        if len(counts) != 1 or not all(each.dims for each in declared):
            return
        count = counts.pop()
        firsts = [(each.dims or ())[0] for each in declared]
        size = config.settings.batch_size or config.usual_batch
        if isinstance(firsts[0], int):
            size = firsts[0]
        elif firsts != [batch_name(each) for each in declared]:
            return
        size = size or (count if count <= _LARGEST_WHOLE_BATCH else _BATCH_OF_MANY)
        if size < count:
            self._samples = self._given
            self._given = {name: array[:size] for name, array in self._given.items()}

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
        given = self._given_inputs(self._proto, inputs, graph)
        if self._outputs:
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
            samples=self._all_samples(graph, given),
        )

    def _from_onnx(self) -> PreparedModel:
        """Prepare the model from its file or its export."""
        config, usual = self._config, self._inputs
        file, graph, path = self._read_at_fitting_sizes()
        self.file, self._proto, inputs = file, file.model.graph, self._inputs
        given = self._given_inputs(self._proto, inputs, graph)
        self._fed = given.arrays
        ref = ModelRef(
            self._source.spec,
            None if config.model.kind == "zoo" else str(file.path),
            str(self._scratch),
            save_arrays(given.arrays, self._scratch),
            save_arrays(self._expected(graph), self._scratch),
            fixed=given.fixed,
            quantised_products=quantised_product_count(file.model),
        )
        file_hash = file_digest(file.path)
        return PreparedModel(
            path,
            inputs.batch_size,
            ref,
            partial(self._for_reference, graph, path, ref, self._read),
            identity=None if self._is_code else (file_hash, ref.inputs, ref.outputs),
            shapes={name: list(kind.shape) for name, kind in inputs.types.items()},
            input_values=given.shown,
            stored_precision=None if config.model.is_module else stored_precision(file),
            info=self._source.info,
            weight_names=self._source.weight_names(),
            warnings=guess_warnings(usual, inputs) + batch_axis_warnings(graph, inputs.batch_size),
            training_warnings=[] if config.model.is_module else batch_norm_warnings(graph),
            samples=self._all_samples(graph, given),
            file_hash=None if config.model.is_module else file_hash,
            file_bytes=None
            if config.model.is_module
            else sum(x.stat().st_size for x in file.paths),
        )

    def _all_samples(self, graph: Graph, given: GivenInputs) -> Arrays:
        """The samples of `--inputs` in the graph's dtypes, if there are more than one batch."""
        return {
            name: as_type(name, array, graph.types[name].dtype, graph.ranges.get(name))
            for name, array in self._samples.items()
            if name not in given.fixed
        }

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
            found = fitting_inputs(
                self._inputs, partial(resolve, self._declared, self._request), tried
            )
        except (BadModel, Unsupported):  # the file as a whole cannot be read
            return False
        if found is None or found is self._inputs:
            return False
        self._inputs = found
        return True

    def _given_inputs(self, proto: onnx.GraphProto, inputs: Inputs, graph: Graph) -> GivenInputs:
        examples = self._usable_examples(inputs)
        return given_inputs(
            self._config,
            self._declared,
            inputs,
            proto,
            graph,
            self._given,
            examples,
            not self._samples,
        )

    def _known_values(self, file: OnnxFile, inputs: Inputs) -> Arrays:
        """The values of the inputs that are the same in every batch."""
        given = self._given_inputs(file.model.graph, inputs, bare_graph(file, inputs))
        return {name: given.arrays[name] for name in given.fixed}

    def _read(self, inputs: Inputs, training: bool = False, loss: str | None = None) -> _Read:
        """Export or open the ONNX file at these shapes, and save its canonical graph."""
        for name, kind in inputs.types.items():
            if kind.size * np.dtype(kind.dtype).itemsize > available_memory():
                shape = format_shape(kind.shape)
                raise UsageError(f"the input {name}, {shape}, does not fit in memory")
        stem = f"{'training' if training else 'batch'}-{inputs.batch_size}"
        file, trained = self._source.onnx(inputs, f"{stem}.onnx", training)
        self._reference.progress.step(f"Normalising {self._config.model.name}")
        known = self._known_values(file, inputs)
        graph = read_onnx(file, inputs, trained, loss or self._config.model.loss, known=known)
        # Where the file runs and the graph does not, the graph's digest must cover the file.
        if graph.unsupported_reason or graph.stored_dtypes:
            digests = np.frombuffer("".join(map(file_digest, file.paths)).encode(), np.uint8)
            graph = replace(graph, weights=graph.weights | {"files": digests})
        save_graph(graph, self._scratch / f"{stem}.json")
        return file, graph, self._scratch / f"{stem}.json"

    def _usable_examples(self, inputs: Inputs) -> Arrays:
        """The module's example inputs whose values matter, resized to the batch.

        An example of one repeated value is taken as a placeholder, unless `--expect` is given.
        """
        usable = {}
        for name, kind in inputs.types.items():
            array = self._source.examples.get(name)
            if array is None or not array.size or array.shape[1:] != kind.shape[1:]:
                continue
            # A vector of one value other than 0 or 1, such as a length, is no placeholder.
            is_setting = array.ndim < 2 and array.max() not in (0, 1)
            if array.min() != array.max() or not array.ndim or is_setting or self._outputs:
                usable[name] = _resized(array, kind.shape[0]) if array.ndim else array
        return usable

    def _expected(self, graph: Graph) -> Arrays:
        expected = by_name("--expect", self._outputs, graph.model_outputs, "output")
        for name, array in expected.items():
            if name in graph.types and array.shape != graph.types[name].shape:
                given, own = format_shape(array.shape), format_shape(graph.types[name].shape)
                cause = f"{name} is recorded as {given}, and the model gives {own}"
                raise UsageError(f"--expect: {cause}")
        return expected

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
        if not (is_heavy and inputs.has_free_batch and is_batched) or self._given or self._outputs:
            return whole
        shapes = {name: (small, *kind.shape[1:]) for name, kind in inputs.types.items()}
        try:
            file, graph, path = read(resolve(self._declared, ShapeRequest(small, shapes)))
        except UsageError:
            return whole
        if not _grows_by_batch(graph, large, small, inputs.batch_size):
            return whole
        service = self._reference.rpc("Looking for a smaller batch")
        if not service.samples_are_independent(str(path), str(large_path)):
            return whole
        index = save_arrays({name: x[:small] for name, x in self._fed.items()}, self._scratch)
        return path, replace(ref, file=ref.file and str(file.path), inputs=index)


def _without_log(error: BaseException) -> str:
    """A worker's message, without the pointer to the log at its end."""
    return str(error).partition("; see ")[0]


def _resized(example: Array, batch_size: int) -> Array:
    """Resize an example's batch. Added samples permute an existing one, so values stay valid."""
    rows = example.reshape(len(example), -1)[np.arange(batch_size) % len(example)]
    rows[len(example) :] = np.random.default_rng(0).permuted(rows[len(example) :], axis=1)
    return rows.reshape(batch_size, *example.shape[1:])


def _grows_by_batch(few: Graph, many: Graph, small: int, large: int) -> bool:
    """Whether two graphs differ only in batch size, which is every input's and output's axis 0."""
    norms = [[node.output for node in x.nodes_of("BatchNormalization")] for x in (few, many)]
    if norms[0] != norms[1] or (few.parameters, few.inputs) != (many.parameters, many.inputs):
        return False
    names = few.model_inputs + few.model_outputs
    shapes = [(few.types[name].shape, many.types[name].shape) for name in names]
    return all(a[:1] == (small,) and b == (large, *a[1:]) for a, b in shapes)

"""Makes a user's model ready, with the shapes and recorded values that they gave."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from samegraph.enums import Mode
from samegraph.errors import BadModel, ModelFailure, UsageError
from samegraph.files.cache import file_digest
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.shapes import GATES, format_shape
from samegraph.graph.store import save_arrays, save_graph
from samegraph.ipc.model_ref import ModelRef
from samegraph.models.given_inputs import given_inputs
from samegraph.models.prepared_model import (
    MANY_ACTIVATIONS,
    PreparedModel,
    reference_batch_size,
    usual_batch,
)
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.source import ModelSource, with_stored_module
from samegraph.models.train_mode import check_modes_agree, loss_for, module_only_graph, obstacle_in
from samegraph.onnx_io.file import OnnxFile, stored_precision
from samegraph.onnx_io.from_onnx import read_onnx
from samegraph.onnx_io.inputs import Declared, Inputs, ShapeRequest, resolve, with_fixed_sizes
from samegraph.onnx_io.recorded import by_name, has_outputs, read_recording
from samegraph.run_config import RunConfig
from samegraph.system.limits import available_memory

_Read = tuple[OnnxFile, Graph, Path]


class UserModel:
    def __init__(
        self,
        config: RunConfig,
        reference: ReferenceClient,
        scratch: Path,
        like: dict[str, Declared] | None = None,
    ) -> None:
        """Dimensions that nothing sets are those that the inputs `like` its own have fixed."""
        self._config, self._reference, self._scratch = config, reference, scratch
        self._is_code = config.model.kind in ("python", "object")
        # The recordings come first, since a module takes a while to load.
        recording = read_recording("--inputs", config.inputs, "input") if config.inputs else []
        expect = config.expect or (
            config.inputs if config.inputs and has_outputs(config.inputs) else None
        )
        self._outputs = read_recording("--expect", expect, "output") if expect else []
        source = self._source = ModelSource(
            with_stored_module(config.model, config.pickled_module, scratch), reference, scratch
        )
        request = ShapeRequest(config.settings.batch_size, config.shapes)
        if like and source.needs_export and not (source.examples or config.shapes or recording):
            request = ShapeRequest(
                None, {k: x.shape for k, x in resolve(like, request).types.items()}
            )
            config = replace(config, shapes=request.shapes)
        named = {each.name or f"input_{n}": each.array for n, each in enumerate(recording)}
        self._declared = source.declared(request, named)
        self._given = by_name("--inputs", recording, self._declared, "input") if recording else {}
        if like and not (self._given or config.shapes or config.settings.batch_size):
            self._declared = with_fixed_sizes(self._declared, like)
        missing = [
            x for x in self._declared if x not in self._given and x not in config.input_values
        ]
        if self._outputs and missing and (config.inputs or not (self._is_code and source.examples)):
            raise UsageError(f"--expect needs the inputs that gave it; {missing[0]} is missing")
        for name, array in self._given.items():
            if config.shapes.get(name, array.shape) != array.shape:
                raise UsageError(
                    f"--inputs has {name} as {format_shape(array.shape)}, unlike --shape"
                )
        shapes = config.shapes | {name: array.shape for name, array in self._given.items()}
        self._inputs = resolve(
            self._declared, ShapeRequest(config.settings.batch_size, shapes, usual_batch(config))
        )

    def prepared(self) -> PreparedModel:
        inputs, info = self._inputs, self._source.info
        file, graph, path = self._read(inputs)
        self.file = file
        given = given_inputs(
            self._config, self._declared, inputs, file, graph, self._given, self._usable_examples()
        )
        fed = self._fed = given.arrays
        ref = ModelRef(
            self._source.spec,
            None if self._config.model.kind == "zoo" else str(file.path),
            str(self._scratch),
            save_arrays(fed, self._scratch),
            save_arrays(self._expected(graph), self._scratch),
            fixed=given.fixed,
        )
        prepared = PreparedModel(
            path,
            inputs.batch_size,
            ref,
            partial(self._for_reference, graph, path, ref, self._read),
            identity=None if self._is_code else (file_digest(file.path), ref.inputs, ref.outputs),
            shapes={name: list(kind.shape) for name, kind in inputs.types.items()},
            input_values=given.shown,
            stored_precision=None if self._config.model.is_module else stored_precision(file),
            info=info,
            weight_names=self._source.weight_names(),
            warnings=_notes_on_samples(graph, inputs.batch_size),
            training_warnings=[] if self._config.model.is_module else _notes_on_batch_norm(graph),
        )
        if (
            self._source.needs_export
            and Mode.TRAIN in self._config.modes
            and not graph.unsupported_reason
        ):
            try:
                prepared.in_training = self._in_training(prepared)
            except BadModel as error:
                prepared.training_failure = str(error)
        return prepared

    def _in_training(self, usual: PreparedModel) -> PreparedModel | None:
        """The module as its own `train()` defines it, unless the `usual` export holds that."""
        mode = self._source.train_mode(self._inputs)
        ref = replace(usual.ref, outputs={}, in_train_mode=True, is_random=mode.is_random)
        prepared, obstacle = usual, mode.obstacle
        if mode.differs and not obstacle:
            read = partial(self._read, training=True, loss=loss_for(mode, usual.graph))
            try:
                file, graph, path = read(self._inputs)
                ref = replace(ref, file=str(file.path))
                shrink = partial(self._for_reference, graph, path, ref, read)
                prepared = replace(usual, path=path, ref=ref, shrink=shrink)
            except (BadModel, ModelFailure) as error:
                obstacle = str(error).partition("; see ")[0]
        if obstacle := obstacle or obstacle_in(prepared, mode, self._reference):
            alone = self._scratch / "module-only.json"
            save_graph(module_only_graph(mode, usual.graph, self._source, obstacle), alone)
            prepared = replace(usual, path=alone, ref=ref, shrink=lambda: (alone, ref))
        if prepared is usual:
            return None
        check_modes_agree(self._config, usual, prepared.graph, self.file)
        return prepared

    def _read(self, inputs: Inputs, training: bool = False, loss: str | None = None) -> _Read:
        for name, kind in inputs.types.items():
            if kind.size * np.dtype(kind.dtype).itemsize > available_memory():
                raise UsageError(
                    f"the input {name}, {format_shape(kind.shape)}, does not fit in memory"
                )
        stem = f"{'training' if training else 'batch'}-{inputs.batch_size}"
        file, trained = self._source.onnx(inputs, f"{stem}.onnx", training)
        self._reference.progress.step(f"Normalising {self._config.model.name}")
        graph = read_onnx(file, inputs, trained, loss or self._config.model.loss)
        if graph.unsupported_reason:  # nothing else would tell two such files apart
            digests = [
                file_digest(file.path.parent / x) for x in (file.path.name, *file.external_files)
            ]
            graph = replace(
                graph, weights={"files": np.frombuffer("".join(digests).encode(), np.uint8)}
            )
        save_graph(graph, self._scratch / f"{stem}.json")
        return file, graph, self._scratch / f"{stem}.json"

    def _usable_examples(self) -> Arrays:
        """Those that are all zeros or ones only show a shape, unless outputs were recorded."""
        examples = self._source.examples
        usable = {}
        for name, kind in self._inputs.types.items():
            array = examples.get(name)
            if array is None or not array.size or array.shape[1:] != kind.shape[1:]:
                continue
            is_setting = array.ndim < 2 and array.max() not in (0, 1)
            is_telling = array.min() != array.max() or not array.ndim or is_setting or self._outputs
            if is_telling:
                usable[name] = _resized(array, kind.shape[0]) if array.ndim else array
        return usable

    def _expected(self, graph: Graph) -> Arrays:
        expected = by_name("--expect", self._outputs, graph.model_outputs, "output")
        for name, array in expected.items():
            if name in graph.types and array.shape != graph.types[name].shape:
                given, own = format_shape(array.shape), format_shape(graph.types[name].shape)
                raise UsageError(
                    f"--expect: {name} is recorded as {given}, and the model gives {own}"
                )
        return expected

    def _for_reference(
        self, large: Graph, large_path: Path, ref: ModelRef, read: Callable[[Inputs], _Read]
    ) -> tuple[Path, ModelRef]:
        inputs, whole = self._inputs, (large_path, ref)
        small = reference_batch_size(inputs.batch_size)
        is_heavy = large.activation_count > MANY_ACTIVATIONS and small < inputs.batch_size
        is_batched = all(x.shape[:1] == (inputs.batch_size,) for x in self._fed.values())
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
        fed = {name: x[:small] for name, x in self._fed.items()}
        index = save_arrays(fed, self._scratch)
        return path, replace(ref, file=ref.file and str(file.path), inputs=index)


def _resized(example: Array, batch_size: int) -> Array:
    """Further samples hold the example's values, which suit the model, in another order."""
    rows = example.reshape(len(example), -1)[np.arange(batch_size) % len(example)]
    rows[len(example) :] = np.random.default_rng(0).permuted(rows[len(example) :], axis=1)
    return rows.reshape(batch_size, *example.shape[1:])


def _notes_on_samples(graph: Graph, batch_size: int) -> list[str]:
    batches = {graph.types[x.inputs[0]].shape[1] for x in graph.nodes if x.op in GATES}
    if all(size % batch_size == 0 for size in batches):
        return []
    return [
        f"The batch is taken to be {batch_size}, but a recurrent layer sees {min(batches)}. If time"
        " is the first axis, samples per second are really steps per second."
    ]


def _grows_by_batch(few: Graph, many: Graph, small: int, large: int) -> bool:
    """Whether the two have the same nodes, and every input and output has its samples first."""
    if [node.output for node in few.nodes_of("BatchNormalization")] != [
        node.output for node in many.nodes_of("BatchNormalization")
    ] or (few.parameters, few.inputs) != (many.parameters, many.inputs):
        return False
    shapes = [
        (few.types[x].shape, many.types[x].shape) for x in few.model_inputs + few.model_outputs
    ]
    return all(a[:1] == (small,) and b == (large, *a[1:]) for a, b in shapes)


def _notes_on_batch_norm(graph: Graph) -> list[str]:
    biased = [node for node in graph.nodes_of("Conv") if len(node.inputs) == 3]
    norms = ("BatchNormalization", "GroupNormalization", "LayerNormalization")
    if not biased or any(node.op in norms for node in graph.nodes):
        return []
    # The names that PyTorch's two exporters give the weights that they fold.
    is_certain = any(
        node.inputs[2].startswith("onnx::Conv") or node.inputs[2].endswith("weight_bias")
        for node in biased
    )
    if is_certain:
        return ["The file's batch norm was folded into its convolutions, so it trains without any."]
    return [
        "The file has no batch norm. If the network had any, it was folded away, and training"
        " here does without it."
    ]

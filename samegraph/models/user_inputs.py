"""The inputs of a user's model: their shapes, and the values that the user has given.

A recording is a file of saved tensors, from `--inputs` or `--expect`. A module's examples are the
example inputs that came with it.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from samegraph.errors import UsageError
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.shapes import format_shape
from samegraph.models.given_inputs import GivenInputs, given_inputs
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.source import ModelSource
from samegraph.models.texts import tokenised
from samegraph.onnx_io.inputs import (
    Declared,
    Inputs,
    ShapeRequest,
    batch_name,
    resolve,
    with_fixed_sizes,
)
from samegraph.onnx_io.recorded import Recording, as_type, by_name, has_outputs, read_recording
from samegraph.run_config import RunConfig

# With no --batch-size, up to the first number of samples make one batch. More make batches of the
# second.
_LARGEST_WHOLE_BATCH, _BATCH_OF_MANY = 32, 8


def read_recordings(config: RunConfig) -> tuple[Recording, Recording]:
    """Read the arrays of `--inputs`, and the expected outputs."""
    inputs = []
    if config.inputs and not config.has_text_inputs:
        inputs = read_recording("--inputs", config.inputs, "input")
    expect = config.expect
    if not expect and config.inputs and has_outputs(config.inputs):
        expect = config.inputs
    return inputs, read_recording("--expect", expect, "output") if expect else []


class UserInputs:
    """Combines what a model declares of its inputs with the user's shapes and recordings."""

    def __init__(
        self,
        config: RunConfig,
        source: ModelSource,
        recordings: tuple[Recording, Recording],
        like: dict[str, Declared] | None,
        reference: ReferenceClient,
        scratch: Path,
    ) -> None:
        """`like` are another model's inputs, whose fixed sizes fill in those that are unset."""
        self._config, self._source = config, source
        recording, self.outputs = recordings
        request = ShapeRequest(config.settings.batch_size, config.shapes)
        # A module declares no shapes. If nothing else gives them, use the other model's.
        if like and source.needs_export and not (source.examples or config.shapes or recording):
            shapes = {name: kind.shape for name, kind in resolve(like, request).types.items()}
            request = ShapeRequest(None, shapes)
            config = replace(config, shapes=shapes)
        if config.has_text_inputs:
            recording = tokenised(config, source, source.declared(request, {}), reference, scratch)
        named = {each.name or f"input_{n}": each.array for n, each in enumerate(recording)}
        self.declared = source.declared(request, named)
        self.recorded = by_name("--inputs", recording, self.declared, "input") if recording else {}
        self._samples: Arrays = {}
        if (config.takes_many_batches or config.has_text_inputs) and not self.outputs:
            self._keep_first_batch()
        if like and not (self.recorded or config.shapes or config.settings.batch_size):
            self.declared = with_fixed_sizes(self.declared, like)
        # Expected outputs mean nothing for random inputs, so each input needs a value. Without
        # --inputs, the examples that came with the user's own code may supply them.
        missing = [x for x in self.declared if x not in self.recorded | config.input_values]
        if (
            self.outputs
            and missing
            and (config.inputs or not (config.model.is_code and source.examples))
        ):
            raise UsageError(f"--expect needs the inputs that gave it; {missing[0]} is missing")
        for name, array in self.recorded.items():
            if config.shapes.get(name, array.shape) != array.shape:
                shape = format_shape(array.shape)
                raise UsageError(f"--inputs has {name} as {shape}, unlike --shape")
        shapes = config.shapes | {name: array.shape for name, array in self.recorded.items()}
        self._request = ShapeRequest(config.settings.batch_size, shapes, config.usual_batch)

    def resolved(self, guesses: dict[str, int] | None = None) -> Inputs:
        """The inputs' shapes. `guesses` replace the default sizes of dimensions that are unset."""
        return resolve(self.declared, self._request, guesses)

    def _keep_first_batch(self) -> None:
        """If the recorded inputs have more samples than a batch, set all of them aside."""
        config = self._config
        counts = {len(array) if array.ndim else 0 for array in self.recorded.values()}
        declared = [self.declared[name] for name in self.recorded]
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
            self._samples = self.recorded
            self.recorded = {name: array[:size] for name, array in self.recorded.items()}

    def values(self, proto: onnx.GraphProto, inputs: Inputs, graph: Graph) -> GivenInputs:
        """The values of the inputs that are not drawn at random."""
        examples = self._usable_examples(inputs)
        return given_inputs(
            self._config,
            self.declared,
            inputs,
            proto,
            graph,
            self.recorded,
            examples,
            not self._samples,
        )

    def all_samples(self, graph: Graph, given: GivenInputs) -> Arrays:
        """The samples of `--inputs` in the graph's dtypes, if there are more than one batch."""
        return {
            name: as_type(name, array, graph.types[name].dtype, graph.ranges.get(name))
            for name, array in self._samples.items()
            if name not in given.fixed
        }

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
            if array.min() != array.max() or not array.ndim or is_setting or self.outputs:
                usable[name] = _resized(array, kind.shape[0]) if array.ndim else array
        return usable

    def expected(self, graph: Graph) -> Arrays:
        """The recorded outputs, by the graph's names."""
        expected = by_name("--expect", self.outputs, graph.model_outputs, "output")
        for name, array in expected.items():
            if name in graph.types and array.shape != graph.types[name].shape:
                given, own = format_shape(array.shape), format_shape(graph.types[name].shape)
                cause = f"{name} is recorded as {given}, and the model gives {own}"
                raise UsageError(f"--expect: {cause}")
        return expected


def _resized(example: Array, batch_size: int) -> Array:
    """Resize an example's batch. Added samples permute an existing one, so values stay valid."""
    rows = example.reshape(len(example), -1)[np.arange(batch_size) % len(example)]
    rows[len(example) :] = np.random.default_rng(0).permuted(rows[len(example) :], axis=1)
    return rows.reshape(batch_size, *example.shape[1:])

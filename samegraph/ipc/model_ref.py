"""What a worker needs to know of the model, beside its graph."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from samegraph.backends.contracts import BoundModule, Source
from samegraph.config.model_spec import ModelSpec
from samegraph.generation.contracts import LoadModule
from samegraph.generation.decoder import Decoder
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.store import load_arrays
from samegraph.plugins import load_plugin


@dataclass(frozen=True)
class ModelRef:
    """Where a worker finds the model's module or file, and its given inputs and outputs."""

    spec: ModelSpec | None = None
    """The model that `--model` names."""
    file: str | None = None
    """The model's ONNX file. None for a zoo model."""
    folder: str = ""
    """The folder in which `graph.store.save_arrays` has stored the `inputs` and `outputs`."""
    inputs: dict[str, str] = field(default_factory=dict)
    """The inputs that came with the model or from the user, as an index for `load_arrays`."""
    outputs: dict[str, str] = field(default_factory=dict)
    """The expected outputs, as such an index."""
    in_train_mode: bool = False
    """Whether training has a graph of its own, exported with the module in `train()`."""
    is_random: bool = False
    """Whether the module draws any random numbers in `train()`, for dropout or anything else."""
    fixed: list[str] = field(default_factory=list)
    """The inputs, such as lengths, that keep their given values in every batch."""
    quantised_products: int = 0
    """The number of the file's convolutions and matrix products that have integer weights."""
    decoder: Decoder | None = None
    """The language model's files and graphs, for `generate`."""

    def batch(self, graph: Graph, seed: int) -> Arrays:
        """A batch with the user's inputs where their shapes fit, and random values elsewhere."""
        drawn: Arrays = load_plugin("data.synthetic").batch(graph, seed)
        given = load_arrays(self.inputs, Path(self.folder))
        fits = {name for name in given.keys() & drawn if given[name].shape == drawn[name].shape}
        return drawn | {name: given[name] for name in fits}

    def other_batch(self, graph: Graph, seed: int) -> Arrays:
        """A random batch that ignores the given inputs, except the `fixed` ones."""
        kept = {name: x for name, x in self.inputs.items() if name in self.fixed}
        return replace(self, inputs=kept).batch(graph, seed)

    def expected(self) -> Arrays:
        """The outputs that were given with the model, if any."""
        return load_arrays(self.outputs, Path(self.folder))

    def source(self, graph: Graph, seed: int, for_gate: bool = False) -> Source:
        """The module or file that the graph was made from.

        With `for_gate` (for the parity gate), the module runs without dropout, and draws the same
        random numbers in each call.
        """
        if (spec := self.spec) is None or not spec.is_module:
            return Source(file=self.file)

        # Load the module only when a converter asks for it, since that imports PyTorch.
        def module(names: Any) -> BoundModule:
            needs_weights = bool(graph.unsupported_reason) or self.in_train_mode
            loaded = load_plugin("zoo.sources").load(spec, seed, needs_weights)
            around = None  # a context manager to run each call in
            if for_gate and self.is_random:
                randomness = load_plugin("zoo.randomness")
                has_graph = not graph.unsupported_reason
                around = randomness.WithoutDropout if has_graph else randomness.same_draws
            return cast(BoundModule, loaded.bound(names, around))

        return Source(module, self.file, spec.kind == "zoo" and spec.network.is_exact)

    def decoder_module(self, seed: int) -> LoadModule | None:
        """A function that builds the language model's PyTorch module. None for an ONNX file."""
        if (spec := self.spec) is None or not spec.is_module:
            return None

        def load() -> Any:
            loading = load_plugin("zoo.decoders.loading")
            return loading.as_decoder(loading.language_model(spec, seed))

        return load

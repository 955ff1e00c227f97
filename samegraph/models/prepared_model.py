"""A run's model, ready to be loaded: its graph at the chosen shapes, and its reference data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from samegraph.backends.contracts import ModuleInfo
from samegraph.config.identity import Identity, hash_of
from samegraph.enums import Mode
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.store import graph_digest, load_graph, save_arrays
from samegraph.ipc.model_ref import ModelRef
from samegraph.ipc.protocol import BackendService
from samegraph.models.reference_client import ReferenceClient

MANY_ACTIVATIONS = 100_000_000
"""With more activations than this, the reference tries a smaller batch than the timed one."""
_TRACING_SECONDS_PER_NODE = 0.1


def reference_batch_size(batch_size: int) -> int:
    """A small divisor of the timed batch size, so that copies of the small batch fill it."""
    return next((size for size in (2, 3, 5, 7, 11, 13) if batch_size % size == 0), 1)


@dataclass(frozen=True)
class DecoderFacts:
    """What a row says of a language model, and the graph of its step does not show."""

    parameters: int
    prompt_tokens: int
    """The length of the prompt, which goes to the encoder if that takes text."""
    bytes_per_step: int
    """The size of the weights and of the cache that one decode step reads."""


@dataclass
class PreparedModel:
    """A canonical graph on disk, with what a worker needs to load it and a row to describe it."""

    path: Path
    """The file of the graph that is timed."""
    batch_size: int
    ref: ModelRef
    """Where a worker finds the original module or file, and any given inputs and outputs."""
    shrink: Callable[[], tuple[Path, ModelRef]]
    """Builds the graph for `for_reference`."""
    identity: object
    """What a parity verdict depends on beside the graph. None if unknown, so nothing is cached."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """Each input's shape. Empty for a zoo model at its default input size."""
    input_values: dict[str, list[float]] = field(default_factory=dict)
    """The values of small inputs, such as a sample rate, for the report."""
    stored_precision: str | None = None
    """The precision of an ONNX file's weights, if they are quantised or not float32."""
    info: ModuleInfo = field(default_factory=ModuleInfo)
    weight_names: list[str] = field(default_factory=list)
    """The names of all stored tensors, for a model that may store more than its graph reads."""
    warnings: list[str] = field(default_factory=list)
    training_warnings: list[str] = field(default_factory=list)
    """Warnings that are shown only if the run has the `train` mode."""
    dataset: str | None = None
    """The name of the data set that supplies its inputs, if any."""
    samples: Arrays = field(default_factory=dict)
    """All the samples of `--inputs`, if it has more than the first batch that is timed."""
    file_hash: str | None = None
    """The SHA-256 of its ONNX file. None for a PyTorch module."""
    file_bytes: int | None = None
    """The size of its ONNX file with any external data. None for a PyTorch module."""
    in_training: "PreparedModel | None" = None
    """A separate model for training, if `train()` changes more than batch norm and `nn.Dropout`."""
    training_failure: str | None = None
    """Why a module does not run in `train()`."""
    decoder_facts: DecoderFacts | None = None
    """Set only for `generate`, whose timed graph is that of one decode step."""

    def for_mode(self, mode: Mode) -> "PreparedModel":
        """The model as it runs in that mode."""
        return self.in_training if mode == Mode.TRAIN and self.in_training else self

    @property
    def revision(self) -> str | None:
        """The model's commit on the Hugging Face Hub, if it comes from there."""
        return self.ref.spec.revision if self.ref.spec else None

    def hashes(self) -> Identity:
        """Hashes and names that identify the loaded model, which `--resume` compares."""
        return {
            "the Hub's revision": self.revision,
            "the model's code": self.info.code,
            "the network": self.digest,
            "the inputs": hash_of(self.ref.inputs),
            # `fixed` names the inputs that `--input` set, and those that were inferred.
            "inferred inputs": self.ref.fixed,
        }

    def feed(self, batch: Arrays, folder: Path) -> None:
        """Use this batch in place of random inputs.

        If the network is large, only the first samples are verified.
        """
        shrink = self.shrink
        index = save_arrays(batch, folder)
        whole = self.ref = replace(self.ref, folder=str(folder), inputs=index)
        if self.identity is not None:
            self.identity = self.identity, index

        def for_reference() -> tuple[Path, ModelRef]:
            if self.graph.activation_count <= MANY_ACTIVATIONS:
                return self.path, whole
            path, ref = shrink()
            types = load_graph(path).types
            first = {name: x[: types[name].shape[0]] for name, x in batch.items()}
            return path, replace(ref, folder=str(folder), inputs=save_arrays(first, folder))

        self.shrink = for_reference

    @cached_property
    def graph(self) -> Graph:
        """The graph that is timed."""
        return load_graph(self.path)

    @cached_property
    def digest(self) -> str:
        """The hash of the graph's structure and weights."""
        return graph_digest(self.path)

    @property
    def tracing_seconds(self) -> float:
        """The extra seconds that a framework may take to trace and optimise the graph."""
        return _TRACING_SECONDS_PER_NODE * len(self.graph.nodes)

    @cached_property
    def for_reference(self) -> tuple[Path, ModelRef]:
        """The graph that the reference evaluates, which may have a smaller batch."""
        return self.shrink()

    def load_into(
        self, service: BackendService, mode: Mode, preferred: str | None = None
    ) -> list[str]:
        """Load it in a backend's worker. Returns the layouts to try, the `preferred` one first."""
        return service.load(str(self.path), self.ref, mode, preferred)

    def generate_reference_data(
        self, reference: ReferenceClient, modes: Sequence[Mode], folder: Path, replicas: int = 1
    ) -> None:
        """Evaluate the reference in each mode, and store its data in a subfolder of that name."""
        for mode in modes:
            path, ref = self.for_mode(mode).for_reference
            service = reference.rpc(f"Evaluating the float64 reference ({mode})")
            service.evaluate(str(path), ref, mode, reference.target, str(folder / mode), replicas)

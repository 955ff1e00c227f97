"""The model of a run, made ready: its graph at the chosen shapes, and the gate's evidence."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from samegraph.backends.contracts import ModuleInfo
from samegraph.config.identity import Identity, content_hash
from samegraph.config.run_config import RunConfig
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.store import graph_digest, load_graph, save_arrays
from samegraph.ipc.model_ref import ModelRef
from samegraph.ipc.process import Worker
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.zoo_cache import ZooCache
from samegraph.worker.timing.loadgen import MULTI_STREAM_SAMPLES

MANY_ACTIVATIONS = 100_000_000
"""Beyond it, the reference looks for a smaller batch that stands for the timed one."""
_TRACING_SECONDS_PER_NODE = 0.1


def reference_batch_size(batch_size: int) -> int:
    """A small batch that can be repeated up to the timed one."""
    return next((size for size in (2, 3, 5, 7, 11, 13) if batch_size % size == 0), 1)


@dataclass
class PreparedModel:
    path: Path
    """Of the graph that is timed."""
    batch_size: int
    ref: ModelRef
    shrink: Callable[[], tuple[Path, ModelRef]]
    identity: object
    """What a verdict depends on beside the graph; nothing, if that cannot be told."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    input_values: dict[str, list[float]] = field(default_factory=dict)
    stored_precision: str | None = None
    facts: ModuleInfo = field(default_factory=ModuleInfo)
    weight_names: list[str] = field(default_factory=list)
    """Of all that the model stores, where that may be more than its graph reads."""
    warnings: list[str] = field(default_factory=list)
    training_warnings: list[str] = field(default_factory=list)
    dataset: str | None = None
    in_training: "PreparedModel | None" = None
    """For a module whose `train()` changes more than batch norm and `nn.Dropout`."""
    training_failure: str | None = None
    """Why a module does not run in `train()`."""

    def for_mode(self, mode: str) -> "PreparedModel":
        """The model as it runs in that mode."""
        return (mode == "train" and self.in_training) or self

    @property
    def revision(self) -> str | None:
        return self.ref.spec.revision if self.ref.spec else None

    def contents(self) -> Identity:
        """What was loaded, beyond the files that the options name."""
        return {
            "the Hub's revision": self.revision,
            "the model's code": self.facts.code,
            "the network": self.digest,
            "the inputs": content_hash(self.ref.inputs),
            "inferred inputs": self.ref.fixed,
        }

    def feed(self, batch: Arrays, folder: Path) -> None:
        """Time this batch, and verify it: whole, or its first samples if the network is large."""
        shrink, index = self.shrink, save_arrays(batch, folder)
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
        return load_graph(self.path)

    @cached_property
    def digest(self) -> str:
        return graph_digest(self.path)

    @property
    def tracing_seconds(self) -> float:
        """What a framework may take to trace and optimise the graph, which is no hang."""
        return _TRACING_SECONDS_PER_NODE * len(self.graph.nodes)

    @cached_property
    def for_reference(self) -> tuple[Path, ModelRef]:
        """The graph that the reference evaluates, which may have a smaller batch."""
        return self.shrink()

    def load_into(self, worker: Worker, mode: str, preferred: str | None = None) -> list[str]:
        """Tells the layouts that are in question, with the `preferred` one first if it is."""
        return list(worker.call("load", **self.for_worker, mode=mode, preferred=preferred))

    @property
    def for_worker(self) -> dict[str, object]:
        return {"graph": str(self.path), "ref": asdict(self.ref)}

    def generate_reference_data(
        self, reference: ReferenceClient, modes: Sequence[str], folder: Path, replicas: int = 1
    ) -> None:
        """Leave each mode's in a subfolder of that name."""
        for mode in modes:
            path, ref = self.for_mode(mode).for_reference
            reference.call(
                f"Evaluating the float64 reference ({mode})",
                "evaluate",
                graph=str(path),
                mode=mode,
                ref=asdict(ref),
                device=reference.target.device,
                folder=str(folder / mode),
                precision=reference.target.precision,
                replicas=replicas,
            )


def prepare(config: RunConfig, reference: ReferenceClient, scratch: Path) -> PreparedModel:
    if (
        config.model.kind != "zoo"
        or config.shapes
        or config.inputs
        or config.expect
        or config.input_values
    ):
        from samegraph.models.user_model import UserModel  # slow to import

        return UserModel(config, reference, scratch).prepared()
    files, ref = ZooCache(config.model, reference), ModelRef(config.model)
    batch_size = config.batch_size or usual_batch(config) or 1
    small = reference_batch_size(batch_size)
    prepared = PreparedModel(
        files.graph(batch_size), batch_size, ref, lambda: (files.graph(small), ref), ()
    )
    if config.model.size:
        prepared.shapes = {
            x: list(prepared.graph.types[x].shape) for x in prepared.graph.model_inputs
        }
    return prepared


def usual_batch(config: RunConfig) -> int | None:
    if config.timing and (latency := config.timing.latency):
        return MULTI_STREAM_SAMPLES if latency.scenario == "multi-stream" else 1
    if config.model.kind != "zoo":
        return None
    network = config.model.network
    if config.device.kind == "mps":  # whose memory is also the system's
        return max(int(network.cpu_batch), int(network.gpu_batch) // 2)
    return int(network.cpu_batch if config.device.kind == "cpu" else network.gpu_batch)

"""What the parent may ask of each kind of worker. `samegraph.worker` implements these.

A phase is one timed call: inference, forward, backward or iteration. A block is one backend's
uninterrupted run of timed calls within a round.
"""

from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from samegraph.config.mlperf import LoadGenTrial
from samegraph.config.replication import ProcessRank
from samegraph.config.settings import Target
from samegraph.config.training import Schedule
from samegraph.enums import Mode
from samegraph.exporting.contracts import Signature
from samegraph.ipc import replies
from samegraph.ipc.model_ref import ModelRef
from samegraph.results.measures import Memory, Profile, Score
from samegraph.results.records import Parity
from samegraph.training.batch_spec import BatchSpec

Details = dict[str, Any]
"""What a framework reports of itself: its `version`, its BLAS library and so on."""
ArrayIndex = dict[str, str]
"""Names arrays that `graph.store.save_arrays` has stored in a folder, for `load_arrays`."""
S = TypeVar("S")


@dataclass(frozen=True)
class ServiceModule(Generic[S]):
    """Names the module whose class `Service` implements the protocol `S`."""

    name: str


@dataclass(frozen=True)
class BatchRange:
    """Which batches the loader is to make."""

    split: str
    """The name of the data set's split to read."""
    batch_spec: BatchSpec
    is_training: bool
    numbers: range
    """The batches' positions in the sequence of all batches."""
    processes: int
    """`num_workers` for PyTorch's `DataLoader`."""
    limit: int | None = None
    """How many of the split's samples an evaluation uses. None means all."""


class AddonService(Protocol):
    """Lets a worker use a package that is installed outside its Python."""

    def lacks(self, module: str) -> str | None:
        """None if the module is installed, or else the ABI tag of the Python to install it for."""

    def add_import_path(self, folder: str) -> None:
        """Make the packages in this folder importable."""


class BackendService(AddonService, Protocol):
    """One backend's worker. `start` and `load` come first; timing needs `build` and `warm_up`."""

    def start(self, converter: str, runner: str, target: Target) -> Details:
        """Import and configure the framework."""

    def load(
        self, graph: str, ref: ModelRef, mode: Mode, preferred: str | None = None
    ) -> list[str]:
        """Load the graph's file. Returns the layouts to try, the `preferred` or usual one first."""

    def check(self, reference_data: str) -> Parity:
        """Run the parity gate against the reference data (float64 results) in this folder."""

    def check_case(self, path: str, optimized: bool = True) -> Parity | None:
        """Check one stored case: a graph with its inputs and expected results.

        Returns None if `optimized` is false and the backend cannot switch graph optimisations off.
        """

    def passes_at_fault(self, path: str) -> list[str]:
        """The optimiser's passes without which a failing case is right, if it has such switches."""

    def pass_names(self) -> list[str]:
        """The optimiser's passes that can be switched off."""

    def time_case(self, path: str, passes_off: tuple[str, ...]) -> list[float]:
        """Time one block of a stored case's steps, and return each step's ms.

        In training, a step is a forward and a backward pass.
        """

    def reads_the_file(self) -> bool:
        """Whether the backend runs the model's ONNX file itself, rather than the graph."""

    def build(self, transfers: bool, layouts: list[str], free_bytes: int) -> replies.BuildReply:
        """Build the program in the fastest of these layouts.

        They are timed together if `free_bytes` of host memory leaves room. With `transfers`, timed
        inference includes the copies from and to the host.
        """

    def warm_up(self, calls: int = 1) -> replies.WarmUpReply:
        """Run each phase untimed, at least `calls` times."""

    def block(
        self, phases: tuple[str, ...], step_ms: float, block_ms: float, calls: int = 1
    ) -> replies.BlockReply:
        """Time one block: back-to-back calls of these phases for `block_ms`, at least `calls`.

        `step_ms` is the time of one call, from `warm_up`.
        """

    def check_finite(self) -> None:
        """Raise `Inconclusive` if outputs or weights stopped being finite during the timing."""

    def store_outputs(self, inputs: ArrayIndex, folder: str) -> ArrayIndex:
        """Run the timed program on a batch that is stored in the folder, and store its outputs."""

    def run_for(self, phases: tuple[str, ...], seconds: float, step_ms: float) -> replies.RunReply:
        """Run these phases without pause for about `seconds`. `step_ms` is as for `block`."""

    def matmul_rate(self, side: int) -> float:
        """The FLOP/s of a product of two square matrices."""

    def round_trip_ms(self) -> float:
        """The time of one inference with its copies from and to the host."""

    def loadgen_trial(self, folder: str, batch_size: int, trial: LoadGenTrial) -> dict[str, Any]:
        """Run one MLPerf trial. Returns LoadGen's log by key."""

    def profile(self) -> Profile:
        """Time each operator. The timed program is freed first, to make room for a new one."""

    def unload(self) -> int:
        """Free the model. Returns the process's peak RSS in bytes."""

    def cuda_libraries(self) -> dict[str, int | None]:
        """The CUDA and cuDNN versions that are loaded, which may not be those of the build."""


class MemoryService(BackendService, Protocol):
    """A backend's worker that records its RSS before it loads a model, as a baseline."""

    def measure_memory(self) -> Memory:
        """Build the program, run it, and return its peak memory."""


class GenerationService(MemoryService, Protocol):
    """A backend's worker for `generate`. Its phases are prefill, and decode per token."""

    def read_bandwidth(self) -> float:
        """The bytes per second that a product of a vector and a large matrix reads."""


class TrainingService(MemoryService, Protocol):
    """A backend's worker for real data. `listen` comes before each run of batches."""

    def begin_training(
        self, folder: str, state: list[ArrayIndex], step: int, schedule: Schedule
    ) -> None:
        """Continue from this step, with the weights and moments that `save_state` returns."""

    def load_weights(self, folder: str, weights: ArrayIndex) -> None:
        """Rebuild the inference program with these weights, since a built one's are frozen."""

    def listen(self, pipes: list[str]) -> None:
        """Start reading the loader's batches, from one pipe for each replica."""

    def train(self, count: int, crc: int) -> replies.TrainReply:
        """Take up to `count` steps. `crc` is the checksum of the batches before them."""

    def test(self, count: int) -> tuple[int, Score]:
        """Score up to `count` batches. Returns how many it took, and their score."""

    def save_state(self, folder: str, with_moments: bool) -> list[ArrayIndex]:
        """Store the weights, followed by each moment: an optimiser's state, such as Adam's mean."""

    def peak_memory(self) -> Memory:
        """The peak memory of the training steps."""


class ReplicaService(TrainingService, Protocol):
    """A worker with some of a program's replicas. All workers of a group get the same calls."""

    def start_replicas(
        self, converter: str, runner: str, target: Target, strategy: str, rank: ProcessRank
    ) -> Details:
        """Import the framework and its `strategy` plug-in for data parallelism."""

    def join(self) -> None:
        """Connect to the other processes."""

    def check_replicas(self, reference_data: str) -> replies.ReplicaCheckReply:
        """Run the parity gate on the replicas together. Call it before `build`."""

    def engine(self) -> tuple[str, float | None]:
        """The name of the framework's data-parallel engine, and its bucket size in MiB."""

    def allocator_peaks(self) -> list[int | None]:
        """The peak GPU memory of each replica's tensors."""


class ExportService(BackendService, Protocol):
    """A backend's worker for `export --to`. `framework` is the value of that flag."""

    def write(self, framework: str, graph: str, folder: str) -> tuple[Signature, str]:
        """Write the model into the folder. Returns its signature and the README's instructions."""

    def check_written(
        self, framework: str, folder: str, reference_data: dict[Mode, str]
    ) -> dict[Mode, Parity]:
        """Load the model back, and compare it with the reference data of each mode."""


class LoaderService(AddonService, Protocol):
    """The worker that reads a data set and makes its batches."""

    def start(self, dataset: dict[str, Any], folder: str) -> Details:
        """Open a `data.sets.Dataset`, given its fields. Its splits are stored in the folder."""

    def stream(self, batches: BatchRange, pipes: list[str]) -> None:
        """Send the batches, an equal part of each to every pipe."""

    def store(self, batches: BatchRange, folder: str) -> ArrayIndex:
        """Store the range's only batch, as `samples` and `labels`."""


BACKEND_SERVICE = ServiceModule[BackendService]("worker.backend_service")
MEMORY_SERVICE = ServiceModule[MemoryService]("worker.memory_service")
GENERATION_SERVICE = ServiceModule[GenerationService]("worker.generation_service")
TRAINING_SERVICE = ServiceModule[TrainingService]("worker.training_service")
REPLICA_SERVICE = ServiceModule[ReplicaService]("worker.replica_service")
EXPORT_SERVICE = ServiceModule[ExportService]("worker.export_service")
LOADER_SERVICE = ServiceModule[LoaderService]("worker.loader_service")

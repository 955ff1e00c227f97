"""The interfaces between samegraph and its plug-in folders: zoo, converters and runners.

The zoo provides `BoundModule`, `ModuleInfo` and `TrainMode`. A converter turns a graph into a
`Program`, and a `Runner` runs that. All of this happens in a worker, the backend's subprocess.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.passes.layout import Layout

_ONLY_INFERS = "this runner does not train"
_NO_MOMENTS = "this runner cannot save or restore its optimiser's state"


@dataclass(frozen=True)
class BoundModule:
    """A PyTorch module, with a way to call it on the graph's inputs."""

    network: Any
    """A PyTorch module, whose weights have the graph's names."""
    call: Callable[..., Sequence[Any]]
    """Runs the module, from the graph's inputs to the graph's outputs."""


@dataclass(frozen=True)
class ModuleInfo:
    """Facts about a PyTorch module that are known only once a worker has built it."""

    code: str | None = None
    """The hash of the user's code, for a module of their own."""
    weight_names: list[str] = field(default_factory=list)
    """The keys of its `state_dict`."""
    untrained: list[str] = field(default_factory=list)
    """The names of the weights that the model's repository has no trained values for."""


@dataclass(frozen=True)
class TrainMode:
    """What a user's module was seen to do in `train()`."""

    differs: bool
    """Whether `train()` does more than switch every batch norm and `nn.Dropout` to training."""
    obstacle: str | None
    """What the module does that no graph can express, if anything."""
    dropped: list[tuple[float, int]]
    """Each distinct dropout probability, and the number of tensor elements that it applies to."""
    is_random: bool
    """Whether it draws any random numbers, for dropout or anything else."""
    alters_gradients: bool
    """Whether the module detaches a tensor or has a custom backward, which ONNX cannot express."""
    outputs: dict[str, tuple[tuple[int, ...], str, bool]]
    """By the output's name: (shape, dtype, `requires_grad`)."""
    parameters: list[str]
    """The names of the parameters that training updates."""
    buffers: list[str]
    """The names of the buffers that a step changes, such as batch norm's running statistics."""


@dataclass(frozen=True)
class Source:
    """The module or file that a graph was made from, for a backend that can run it directly."""

    module: Callable[[Sequence[str]], BoundModule] | None = None
    """Builds the module, given the names of the graph's inputs."""
    file: str | None = None
    """The model's ONNX file. None for a model from the zoo."""
    is_exact: bool = False
    """Whether export rounded no constant, so that module and graph must agree in float64."""
    graph: Graph | None = None
    """The graph in float32 and with no batch norm folded, whose weights are the module's."""


@dataclass(frozen=True)
class Program:
    """A graph in one framework's terms."""

    graph: Graph
    """The graph as converted: its shapes and weights are in the program's layout."""
    native: Any
    """What the framework runs. Each runner's module says what it expects here."""
    handles: dict[str, Any]
    """The framework's object, or name, for each of the graph's tensors that a runner touches."""
    layout: Layout = field(default_factory=Layout)
    """Which tensors the program keeps transposed, and in what order of axes."""
    data_format: str = "nchw"
    """The name of its images' layout: nchw or nhwc."""


class Runner(ABC):
    """A program on a device. Arrays come and go by graph name, in the program's layout.

    The four phases (`inference`, `forward`, `backward` and `iteration`) may return before the
    device has finished, and leave their results on the device. A runner need only implement the
    methods of the modes that it serves.
    """

    biased_running_variance = False
    """Whether batch norm's running variance divides by n rather than by n - 1."""
    missing_iteration: str | None = None
    """Why this runner cannot take a whole training step, such as that it lacks the optimiser."""
    caveat: str | None = None
    """What a reader of this program's times must know."""
    cpu_operators: Sequence[str] = ()
    """The operators that a GPU program ran on the CPU. A program with any is not ranked."""
    compiles = False
    """Whether first calls run a compiler, whose time is then reported."""
    batches_per_call = 1
    """How many copies of the batch one call runs concurrently. Its time is divided by this."""
    warm_up_ms = 200.0
    """How long each phase runs before it is timed."""
    clips_gradients = False
    """Whether `iteration` heeds the optimiser's `clip_norm`."""
    loss_scale = 1.0
    """The scale that dynamic loss scaling starts from after `restart`, for training in fp16."""

    def __init__(self, program: Program, target: Target) -> None:
        self.program = program
        self.graph = program.graph
        self.target = target

    @abstractmethod
    def feed(self, inputs: Arrays) -> None:
        """Put a batch on the device, for all later calls."""

    @abstractmethod
    def synchronize(self) -> None:
        """Return once the device has finished all work."""

    @abstractmethod
    def outputs(self) -> Arrays:
        """Copies of the outputs of the last inference, forward or iteration."""

    @property
    def clock(self) -> Callable[[], int]:
        """The clock that times the phases, in nanoseconds.

        A runner that drives its framework in a subprocess, as Caffe's does, uses the clock there.
        """
        return time.perf_counter_ns

    def weight_types(self) -> list[str] | None:
        """The weight type of each convolution and matrix kernel: integer, float32 or half.

        It is asked only of a runner of a quantised or half-precision file. None means unknown.
        """
        return None

    def allocator_peak(self) -> int | None:
        """The most bytes that its tensors have taken on a GPU, if the framework counts them."""
        return None

    def reset_allocator_peak(self) -> None:
        """Start `allocator_peak` again from the current use."""
        return

    @staticmethod
    def release_cached_memory() -> None:
        """Release the GPU memory that the framework caches for deleted programs, if it can."""
        return

    def inference(self) -> None:
        """Run the model on the batch, without gradients."""
        raise Unsupported("this runner only trains")

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        """Set the parameters and buffers, and clear the optimiser's state."""
        raise Unsupported(_ONLY_INFERS)

    def forward(self) -> None:
        """Run the forward pass of training, up to the loss."""
        raise Unsupported(_ONLY_INFERS)

    def backward(self) -> None:
        """Compute the parameters' gradients, after `forward`."""
        raise Unsupported(_ONLY_INFERS)

    def iteration(self) -> None:
        """Take a whole training step: forward, backward and the optimiser's update."""
        raise Unsupported(_ONLY_INFERS)

    def iteration_parts(self) -> list[Callable[[], None]]:
        """`forward`, `backward` and the update, if `iteration` only makes these three calls.

        Each must have finished its work when it returns. One step then gives all three phases'
        times. Otherwise the list is empty.
        """
        return []

    def gradients(self) -> Arrays:
        """Copies of the parameters' gradients, after backward or an iteration with no optimiser.

        Any loss scale has been divided out.
        """
        raise Unsupported(_ONLY_INFERS)

    def state(self) -> Arrays:
        """Copies of the parameters and buffers."""
        raise Unsupported(_ONLY_INFERS)

    def set_learning_rate(self, rate: float) -> None:
        """Set the learning rate from the next iteration on. Callers never pass zero."""
        raise Unsupported("this runner cannot change its learning rate")

    def moments(self) -> list[Arrays]:
        """Copies of the optimiser's state after an iteration: one dict by parameter per moment.

        A moment is a state tensor, such as Adam's mean. `target.optimizer.moments` names them.
        """
        raise Unsupported(_NO_MOMENTS)

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        """Restore the optimiser's state as of that many iterations. Call it after `restart`."""
        raise Unsupported(_NO_MOMENTS)


@dataclass(frozen=True)
class Event:
    """One run of one of a framework's operators, by its profiler's clock."""

    name: str
    start_ms: float
    ms: float
    part: str = "forward"
    """The part of a training step that it belongs to: forward, backward or update."""
    nodes: tuple[str, ...] = ()
    """The graph nodes that it computes. Names that the canonical graph lacks are dropped later."""


class Profiler(ABC):
    """Makes a runner like the timed one, and records its operators.

    `graph` is the canonical graph, which all backends share. `program.graph` is that graph after
    this backend's changes, such as folded batch norms and another layout.
    """

    runner: Runner
    note: str | None = None
    """How these times differ from those of the timed program."""

    def __init__(self, graph: Graph, program: Program, target: Target) -> None:
        self.graph, self.program, self.target = graph, program, target

    @abstractmethod
    def record(self, step: Callable[[], None], count: int) -> list[list[Event]]:
        """Run `count` steps, and return each step's events.

        Events must not be nested. The profiler may run extra steps before these.
        """


class ConverterModule(Protocol):
    """A converter plug-in, which turns a graph into one framework's program.

    It may define `data_formats(graph, target)`, which lists the layouts that it supports, with the
    usual one first. A converter without that function supports only nchw.

    It may set `TAKES_ANY_DTYPE = True`. Otherwise it gets only models in float32, int32, int64,
    uint8 and bool, with no empty output.

    It may set `RUNS_ONNX_FILES = True` if it infers from `source.file` whenever there is one. The
    graph then comes without any pass, which would only cost time and memory.

    For inference, batch norm comes folded. For fp64 the graph comes in float64. For fp16 and bf16
    it comes in float32, and the converter inserts the casts after its own graph passes, by calling
    `samegraph.graph.passes.precision.mixed`.
    """

    def convert(self, graph: Graph, target: Target, source: Source | None) -> Program:
        """Convert the graph. Raise `Unsupported` if the framework cannot express it."""


class RunnerModule(Protocol):
    """A runner plug-in, which sets a framework up and runs its programs.

    It is imported before its converter, so it may prepare the framework's import.
    It may have a `PROFILER`: the plug-in whose `create(graph, program, target)` gives a `Profiler`.
    Its `GENERATOR` names the plug-in for `generate` (see `samegraph.generation.contracts`).
    The parity gate runs each node alone. If compiling them is too slow, `NODE_RUNNER` names the
    plug-in to run them instead.
    Its `UNOPTIMIZED_RUNNER`, if it names one, runs a program with graph optimisations off, and its
    `PASSES` names a `PassesModule`.
    """

    def configure(self, target: Target) -> dict[str, Any]:
        """Set the framework up and describe it: `version`, `blas` and whatever else matters.

        Raise `Unavailable` if this build cannot use the device.
        """

    def create(self, program: Program, target: Target) -> Runner:
        """Put the program on the target's device."""


class PassesModule(Protocol):
    """A plug-in that switches single passes of a framework's graph optimiser off."""

    def names(self, target: Target) -> list[str]:
        """The passes, by the framework's own names for them."""

    def without(
        self, passes: list[str]
    ) -> AbstractContextManager[Callable[[Program, Target], Runner]]:
        """Yield a `RunnerModule.create`. In the block, its programs run without these passes."""

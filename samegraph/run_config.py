"""What is to be run for one model at one size, with the options checked and defaults resolved."""

from dataclasses import dataclass, field
from pathlib import Path

from samegraph.backends.definition import Backend
from samegraph.config.flag_values import Shapes
from samegraph.config.model_spec import ModelSpec
from samegraph.config.option_groups import Options
from samegraph.config.options import BackendOptions, InterpreterOptions, TimingOptions
from samegraph.config.replication import Replication
from samegraph.config.settings import RunSettings, Target
from samegraph.config.training import EvaluationOptions, Hyperparameters
from samegraph.enums import Mode
from samegraph.system.devices import Device


@dataclass(frozen=True)
class BackendSpec:
    """One entry of `--backends`."""

    name: str
    label: str
    """The name in tables, with its options. A backend that is given twice is numbered."""
    definition: Backend
    named: bool
    """False if it was only asked for through `all` or `installed`."""
    given_options: dict[str, str] = field(default_factory=dict)
    """The engine options that follow its name."""

    def engine_options(self, mode: Mode, device: Device) -> dict[str, str]:
        """The value of each option that it has in this mode, defaults included."""
        runner = self.definition.runner(mode)
        declared = runner.options if runner else ()
        return {x.name: x.values_on(device.kind)[0] for x in declared} | self.given_options


@dataclass(frozen=True)
class DataSource:
    """The data set that `--dataset` and `--data-dir` name."""

    name: str | None
    path: Path | None


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """One model at one size, on all the chosen backends. With each of its modes it makes a cell."""

    command: str
    """The command, such as `run`, `verify` or `train`."""
    options: Options
    settings: RunSettings
    model: ModelSpec
    pickled_module: bytes | None
    """The module that the Python API was given."""
    shapes: Shapes
    default_batch_size: int | None
    """The command's batch size, for when neither `--batch-size` nor the model sets one."""
    keeps_classes: bool
    """Whether the number of classes was given, so that a data set must not change it."""
    input_values: dict[str, list[float]]
    """The values from `--input`, by input name."""
    inputs: Path | None
    """The saved input tensors of `--inputs`."""
    expect: Path | None
    """The saved outputs of `--expect`, which the model must reproduce."""
    against: Path | None
    """The ONNX file of `--against`, which the model is compared with."""
    data: DataSource | None
    modes: tuple[Mode, ...]
    backends: list[BackendSpec]
    device: Device
    is_timed: bool
    """Whether programs are built and run, rather than only verified."""
    reverify: bool
    """Whether cached verdicts and layouts are ignored."""
    pythons: dict[str, str]
    """The interpreters that `--python` gives, by framework."""
    reproducers: Path | None
    """The folder in which nodes that fail the parity gate are saved as ONNX files."""
    hyperparameters: Hyperparameters | None
    """Set only for `train`."""
    checkpoint: Path | None
    """The weights to start from."""
    checkpoint_dir: Path | None
    weights_home: Path
    """Without a `checkpoint_dir`, each run keeps its weights in a new folder in this one."""
    replication: Replication | None
    gpus: tuple[Device, ...]
    """The GPUs of the replicas on each host. The first is `device`."""
    host_names: tuple[str, ...] = ()
    """The names of the cluster nodes that it runs on, once they have been assigned."""
    cell_count: int = 1
    """How many cells the command runs. They share `--time-limit`."""
    takes_many_batches: bool = False
    """Whether `inputs` may hold more samples than a batch, to calibrate or to compare on."""
    tokenizers: tuple[ModelSpec, ...] = ()
    """Other models whose tokenizer may read a text file, if this model has none."""
    diagnoses: bool = True
    """Whether a failure of the parity gate is traced to its nodes and its cause."""

    @property
    def has_text_inputs(self) -> bool:
        """Whether `inputs` is a text file, with one sample on each line."""
        return self.inputs is not None and self.inputs.suffix.lower() == ".txt"

    @property
    def target(self) -> Target:
        """The settings that a worker gets."""
        return self.settings.target

    @property
    def timeout(self) -> float:
        """The seconds that a worker may take over one call."""
        return self.options[BackendOptions].timeout

    @property
    def may_install(self) -> bool:
        """Whether a missing framework may be installed."""
        return not self.options[InterpreterOptions].no_install

    @property
    def on_gpu(self) -> bool:
        """Whether the device is a GPU, NVIDIA's or Apple's."""
        return self.device.kind != "cpu"

    @property
    def time_limit(self) -> float | None:
        """The most seconds that the rounds of each of its cells may take, if there is a limit."""
        limit = self.options[TimingOptions].time_limit
        return limit and limit / self.cell_count

    @property
    def starts_side_by_side(self) -> bool:
        """Whether its workers are timed, and yet import and convert at the same time."""
        is_alone = self.options[TimingOptions].cold_start or self.on_gpu or self.replication
        return TimingOptions in self.options and not is_alone

    @property
    def devices(self) -> list[Device]:
        """All the devices that it uses on this host."""
        return list(self.gpus) or [self.device]

    @property
    def streams_data(self) -> bool:
        """Whether it goes through a whole data set, as `train` and `evaluate` do."""
        return EvaluationOptions in self.options

    @property
    def eval_samples(self) -> int | None:
        """How many test samples to score. None means all, and 0 means no evaluation."""
        return self.options[EvaluationOptions].eval_samples

    @property
    def usual_batch(self) -> int | None:
        """The batch size if `--batch-size` is not given. None leaves it to a user's model."""
        if self.default_batch_size or self.model.kind != "zoo":
            return self.default_batch_size
        network = self.model.network
        if self.device.kind == "mps":  # halve the GPU's batch: it shares the system's memory
            return max(int(network.cpu_batch), int(network.gpu_batch) // 2)
        return int(network.gpu_batch if self.on_gpu else network.cpu_batch)

    def backends_for(self, mode: Mode) -> list[BackendSpec]:
        """The backends that get a row in this mode.

        In a run of one mode, a backend that was named gets a row even if it lacks that mode.
        """
        is_only = len(self.modes) == 1
        return [x for x in self.backends if x.definition.runner(mode) or (x.named and is_only)]

    def __str__(self) -> str:
        settings = self.settings
        words = [self.model.name]
        if settings.batch_size:
            words.append(f"batch {settings.batch_size}")
        if settings.prompt_tokens:
            words.append(f"{settings.prompt_tokens} prompt tokens")
        if settings.new_tokens:
            words.append(f"{settings.new_tokens} new tokens")
        words += [f"{k}={'x'.join(map(str, x))}".lstrip("=") for k, x in self.shapes.items()]
        words += [settings.precision, f"threads {settings.threads}"]
        if settings.replicas > 1:
            words.append(f"{settings.replicas} replicas")
        return ", ".join(words)

"""What defines a backend: a converter, and for each mode a runner and its framework."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from samegraph.backends.engine_options import EngineOption
from samegraph.config.replication import INDEPENDENT, REPLICATED
from samegraph.enums import Mode
from samegraph.environments.recipes import Framework


@dataclass(frozen=True)
class DistributedSupport:
    """A framework's engine for data parallelism."""

    plugin: str
    """The module that has the framework's `DistributedStrategy` (see `backends.replicas`)."""
    on_one_host: tuple[str, ...] = (REPLICATED, INDEPENDENT)
    """The values of `--variable-update` that it supports on one machine."""
    across_hosts: tuple[str, ...] = (REPLICATED, INDEPENDENT)
    """Those that it supports across several machines."""
    one_process_per_replica: bool = False
    """Whether each replica needs a process of its own."""
    has_heartbeats: bool = False
    """Whether its processes exchange heartbeats.

    A worker is normally suspended between calls, and such an engine would take it for dead.
    """

    def updates(self, is_across_hosts: bool) -> tuple[str, ...]:
        """The values of `--variable-update` that the engine supports."""
        return self.across_hosts if is_across_hosts else self.on_one_host


# For a framework without such an engine: one independent replica in each process.
NOT_DISTRIBUTED = DistributedSupport(
    "backends.replicas", (INDEPENDENT,), (INDEPENDENT,), one_process_per_replica=True
)


@dataclass(frozen=True)
class RunnerSpec:
    """The runner plug-in of one mode, and the framework that it runs in."""

    framework: Framework
    plugin: str
    distributed: DistributedSupport = NOT_DISTRIBUTED
    options: tuple[EngineOption, ...] = ()
    """The options that the runner reads from `Target.engine_options`."""
    generates: bool = False
    """Whether this inference runner names a `GENERATOR`, which serves the mode `generate`."""


@dataclass(frozen=True)
class Backend:
    """A converter, and a runner for each mode.

    A plug-in is named as `samegraph.plugins.load_plugin` takes it: `folder.module`, or the path of
    a Python file.
    """

    converter: str
    runners: dict[Mode, RunnerSpec]
    only_on: str | None = None
    """The only kind of device that it runs on, if its framework supports more."""
    releases: "ReleaseSeries | None" = None
    """For another package's backend, the releases that `NAME@VERSION` can install."""

    @property
    def options(self) -> list[EngineOption]:
        """The options of all its modes."""
        return list(dict.fromkeys(x for spec in self.runners.values() for x in spec.options))

    @property
    def modes(self) -> list[Mode]:
        """The modes that it runs."""
        return [mode for mode in Mode if self.runner(mode)]

    def runner(self, mode: Mode) -> RunnerSpec | None:
        """The runner that serves a mode, if any."""
        if mode != Mode.GENERATE:
            return self.runners.get(mode)
        inferring = self.runners.get(Mode.INFER)
        return inferring if inferring and inferring.generates else None

    def limited_to(self, option_names: Collection[str]) -> "Backend":
        """The same backend in only those modes that have all of these options."""
        runners = {
            mode: spec
            for mode, spec in self.runners.items()
            if {option.name for option in spec.options}.issuperset(option_names)
        }
        return replace(self, runners=runners)

    def devices(self, mode: Mode) -> list[str]:
        """The kinds of device that it runs on in this mode."""
        runner = self.runner(mode)
        kinds = runner.framework.recipes if runner else {}
        return [kind for kind in kinds if self.only_on in (None, kind)]

    def modes_by_framework(self) -> list[tuple[Framework, list[Mode]]]:
        """Each framework that it uses, with the modes that the framework serves."""
        grouped: dict[str, tuple[Framework, list[Mode]]] = {}
        for mode, spec in self.runners.items():
            grouped.setdefault(spec.framework.name, (spec.framework, []))[1].append(mode)
        return list(grouped.values())


@dataclass(frozen=True)
class ReleaseSeries:
    """The releases of a framework that `NAME@VERSION` can install."""

    framework: Framework
    oldest: str
    """The oldest release that passes the tests."""
    packages: Callable[[str, str], tuple[str, ...]]
    """Gives the requirements for a kind of device and a version specifier.

    Packages whose version must match the release have no pin.
    """
    numpy_2_from: str = "0"
    """The first release that works with NumPy 2. Not all earlier ones declare that they do not."""
    python_3_12_from: str = "0"
    """The first release that runs on Python 3.12."""
    cuda_13_from: str | None = None
    """The first release that is built for CUDA 13, rather than CUDA 12."""
    runs_onnx_file: str | None = None
    """For an engine that reads ONNX, the code with which a bug report's script runs `model.onnx`.

    It reads the arrays `inputs`, their `INPUT_NAMES`, `OUTPUT_NAMES` and `DEVICE`, and sets the
    list `outputs`. Its last statement runs the model, and nothing before it does.
    """
    differentiates_export: str | None = None
    """For a framework that `export --to` writes, the code with which such a script gets gradients.

    The export's one output is a loss. The code sets `outputs` to its gradients with respect to
    those of the `inputs` whose positions are in `WITH_RESPECT_TO`.
    """

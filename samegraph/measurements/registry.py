"""All measurements."""

from samegraph.measurements.energy import EnergyUse
from samegraph.measurements.measurement import Measurement, Stage
from samegraph.measurements.memory import PeakMemory, PeakMemoryAfterBuild
from samegraph.measurements.mlperf import MlperfScenario
from samegraph.measurements.profile import OperatorProfile
from samegraph.run_config import RunConfig

MEASUREMENTS: tuple[Measurement, ...] = (
    PeakMemory(),
    PeakMemoryAfterBuild(),
    EnergyUse(),
    MlperfScenario(),
    OperatorProfile(),  # last, since it ends the timed program
)


def measurements_of(command: str) -> list[Measurement]:
    """The measurements that the command offers, in the order in which they run."""
    return [each for each in MEASUREMENTS if command in each.commands]


def requested_measurements(config: RunConfig, stage: Stage) -> list[Measurement]:
    """The measurements of one stage that the options ask for."""
    offered = measurements_of(config.command)
    return [x for x in offered if x.stage == stage and x.is_requested(config.options)]

"""All measurements."""

from samegraph.measurements.energy import EnergyUse
from samegraph.measurements.measurement import Measurement
from samegraph.measurements.memory import PeakMemory, PeakMemoryAfterBuild
from samegraph.measurements.mlperf import MlperfScenario
from samegraph.measurements.profile import OperatorProfile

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

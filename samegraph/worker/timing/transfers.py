"""Times inference together with its copies from and to the host."""

from collections.abc import Callable

from samegraph.backends.contracts import Runner
from samegraph.backends.executable import Executable
from samegraph.graph.model import Arrays


class RoundTrip(Runner):
    """Runs inference with its copies, from NumPy arrays in the model's layout to NumPy arrays."""

    def __init__(self, executable: Executable, inputs: Arrays) -> None:
        super().__init__(executable.runner.program, executable.runner.target)
        self._executable = executable
        self.feed(inputs)

    @property
    def clock(self) -> Callable[[], int]:
        return self._executable.runner.clock

    def feed(self, inputs: Arrays) -> None:
        self._inputs = inputs

    def inference(self) -> None:
        self._executable.feed(self._inputs)
        self._executable.runner.inference()
        self._executable.runner.synchronize()
        self._outputs = self._executable.outputs()

    def synchronize(self) -> None:
        pass  # `inference` has already waited for the device

    def outputs(self) -> Arrays:
        return self._outputs

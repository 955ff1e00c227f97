"""Runs an ONNX model for inference: a serialised one, or the path of a user's file."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import onnxruntime as ort

from samegraph.backends.contracts import Program, Runner
from samegraph.config.precisions import HALF_TYPES, changes_types
from samegraph.config.settings import Target
from samegraph.errors import OptimizerFault, Unsupported
from samegraph.graph.model import Array, Arrays

from .kernels import weight_types
from .placement import PlacementWatch, fallback_caveat
from .sessions import (
    Opener,
    forbid_the_cpu,
    open_session,
    open_unoptimized,
    provider_for,
    refusing,
    require,
    session_options,
    uses_optional_provider,
)

GENERATOR = "runners.onnxruntime.generation"
PASSES = "runners.onnxruntime.passes"
PROFILER = "runners.onnxruntime.profiler"
UNOPTIMIZED_RUNNER = "runners.onnxruntime.unoptimized"
_ERRORS_ONLY = 3
_LIBRARIES = {"cpu": "MLAS", "cuda": "cuBLAS", "mps": "Core ML"}


def configure(target: Target) -> dict[str, Any]:
    provider = provider_for(target)
    # Not `Unavailable`, which would install the pinned build, since that lacks the provider too.
    if uses_optional_provider(target) and provider[0] not in ort.get_available_providers():
        raise Unsupported(
            f"this build of ONNX Runtime {ort.__version__} has no {provider[0]};"
            " name a Python whose build has it with --python"
        )
    require(provider)
    if target.device == "cuda" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    ort.set_default_logger_severity(_ERRORS_ONLY)
    ort.disable_telemetry_events()
    # Each dropout call takes the next seed, and small seeds give masks that are alike.
    ort.set_seed(int(np.random.default_rng(target.seed).integers(2**24, 2**30)))
    return {"version": ort.__version__, "blas": _LIBRARIES[target.device]}


def create(program: Program, target: Target) -> Runner:
    if target.device != "mps":
        return InferenceRunner(program, target)
    runner = CompilingRunner(program, target, open_session)
    runner.caveat = "Core ML cannot be held to the GPU, and may run some layers on the CPU."
    return runner


def _loads_unoptimized(program: Program, target: Target) -> bool:
    try:
        with refusing("load the file"):
            open_unoptimized(program.native, target, ort.SessionOptions())
    except Unsupported:
        return False
    return True


def on_device(array: Array, device: str) -> ort.OrtValue:
    # A copy, because on the CPU the value shares the array's memory and may be written to.
    return ort.OrtValue.ortvalue_from_numpy(np.array(array, order="C"), device, 0)


class InferenceRunner(Runner):
    def __init__(
        self,
        program: Program,
        target: Target,
        opener: Opener = open_session,
        is_all_on_gpu: bool = False,
    ) -> None:
        super().__init__(program, target)
        self._opener = opener
        self._memory = "cuda" if target.device == "cuda" else "cpu"
        options = session_options(target)
        is_file = isinstance(program.native, str)
        self._watch: PlacementWatch | None = None
        # The CPU would compute a node of half precision in float32.
        if target.device != "cpu" and (is_all_on_gpu or target.precision in HALF_TYPES):
            forbid_the_cpu(options)
        elif opener is open_session and (target.device == "cuda" or uses_optional_provider(target)):
            self._watch = PlacementWatch()
        has_float64 = any(kind.dtype == "float64" for kind in self.graph.types.values())
        may_refuse = is_file or is_all_on_gpu or has_float64 or changes_types(target.precision)
        action = "load the file" if is_file else f"run this model in {target.precision}"
        try:
            with refusing(action) if may_refuse else nullcontext():
                open_it = self._watch.open if self._watch else opener
                self._session = open_it(program.native, target, options)
        except Unsupported as error:
            if is_file and opener is open_session and _loads_unoptimized(program, target):
                raise OptimizerFault(
                    f"the file loads only with optimisations off: {error}"
                ) from error
            raise
        for output in self._session.get_outputs():
            if not output.type.startswith("tensor") or output.type == "tensor(string)":
                raise Unsupported(f"the output {output.name} is a {output.type}, not an array")
        self._binding = self._session.io_binding()
        self._bind_outputs()

    def weight_types(self) -> list[str]:
        if self._opener not in (open_session, open_unoptimized):
            return []
        return weight_types(self.program.native, self.target, self._opener)

    def _bind_outputs(self) -> None:
        for name in self.graph.outputs:
            self._binding.bind_output(name, self._memory)

    def feed(self, inputs: Arrays) -> None:
        self._inputs = {name: on_device(array, self._memory) for name, array in inputs.items()}
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)

    def inference(self) -> None:
        # A binding keeps the last call's arrays, whose shapes may not fit.
        if self.graph.unsupported_reason:
            self._bind_outputs()
        self._session.run_with_iobinding(self._binding)
        if self._watch:
            self._report_fallback(self._watch.finish())
            self._watch = None

    def _report_fallback(self, operators: list[str]) -> None:
        """Record the operators that the provider left to ONNX Runtime's own CPU kernels."""
        if self.target.device != "cpu":
            self.cpu_operators = operators
        elif operators:
            self.caveat = fallback_caveat(self.target, operators)

    def synchronize(self) -> None:
        if self.target.device == "cuda":
            self._binding.synchronize_outputs()

    def outputs(self) -> Arrays:
        arrays = self._binding.copy_outputs_to_cpu()
        return {
            name: np.array(array) for name, array in zip(self.graph.outputs, arrays, strict=True)
        }


class CompilingRunner(Runner):
    """For a provider that compiles as the session opens, which is put off until the first call."""

    compiles = True

    def __init__(self, program: Program, target: Target, opener: Opener) -> None:
        super().__init__(program, target)
        self._opener = opener
        self._opened: InferenceRunner | None = None

    def weight_types(self) -> list[str]:
        """The compiled kernels cannot be looked into, so none is known to use integers."""
        return []

    def feed(self, inputs: Arrays) -> None:
        self._inputs = inputs
        if self._opened:
            self._opened.feed(inputs)

    def inference(self) -> None:
        if self._opened is None:
            self._opened = InferenceRunner(
                self.program, self.target, self._opener, is_all_on_gpu=True
            )
            self._opened.feed(self._inputs)
        self._opened.inference()

    def synchronize(self) -> None:
        if self._opened:
            self._opened.synchronize()

    def outputs(self) -> Arrays:
        assert self._opened is not None
        return self._opened.outputs()

"""Opens ONNX Runtime's sessions on the provider that was asked for, and on no other."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from samegraph.config.precisions import is_narrow
from samegraph.config.settings import Target
from samegraph.errors import Unavailable, Unsupported

from .backends import OPTIMIZATION, PROVIDER, SPINNING, X64_QUANT_PRECISION

Provider = tuple[str, dict[str, str]]
"""Its name and its settings."""
Opener = Callable[[bytes | str, Target, ort.SessionOptions], ort.InferenceSession]
"""`open_session`, or a stand-in for it."""

_CORE_ML = {
    "ModelFormat": "MLProgram",  # the older format computes in float16 on the GPU
    "MLComputeUnits": "CPUAndGPU",
    "AllowLowPrecisionAccumulationOnGPU": "0",
}
_LEVELS = {
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "off": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
}
_NO_CPU = "session.disable_cpu_ep_fallback"
_REFUSALS = (
    errors.EPFail,
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)
_PREAMBLE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")
_SOURCE_LINE = re.compile(r"\S+\.(cc|h):\d+ [^(]*\(.*?\)( const)?( \[with .*?\])? ")


def session_options(target: Target) -> ort.SessionOptions:
    """New session options, with the target's engine options."""
    options = ort.SessionOptions()
    options.graph_optimization_level = _LEVELS[OPTIMIZATION.value_in(target)]
    spins = SPINNING.value_in(target) == "on"
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    if X64_QUANT_PRECISION.value_in(target) == "on":
        options.add_session_config_entry("session.x64quantprecision", "1")
    return options


def uses_optional_provider(target: Target) -> bool:
    """Whether the provider is not the device's default, and so is missing from the usual builds."""
    return PROVIDER.value_in(target) != PROVIDER.values_on(target.device)[0]


def provider_for(target: Target) -> Provider:
    """The execution provider for the target's device and `provider` option."""
    if target.device == "cuda":
        settings = {
            # Off, it also denies half precision its tensor cores. NVIDIA_TF32_OVERRIDE bars TF32.
            "use_tf32": str(int(is_narrow(target.precision))),
            "cudnn_conv_algo_search": "EXHAUSTIVE",
            "cudnn_conv_use_max_workspace": "1",
            "arena_extend_strategy": "kSameAsRequested",
        }
        if target.data_format == "nhwc":
            settings["prefer_nhwc"] = "1"
        if hasattr(errors, "TrainingAgent"):
            # Or each step makes a stream and a cuDNN handle, and ConvGrad keeps using the first.
            settings["use_ep_level_unified_stream"] = "1"
        return "CUDAExecutionProvider", settings
    if target.device == "mps":
        return "CoreMLExecutionProvider", _CORE_ML
    threads = str(target.threads)
    on_cpu: dict[str, Provider] = {
        "cpu": ("CPUExecutionProvider", {}),
        # Without a precision, OpenVINO would compute in bfloat16 on processors that have it.
        "openvino": (
            "OpenVINOExecutionProvider",
            {"device_type": "CPU", "precision": "FP32", "num_of_threads": threads},
        ),
        "dnnl": ("DnnlExecutionProvider", {"num_of_threads": threads}),
        "xnnpack": ("XnnpackExecutionProvider", {"intra_op_num_threads": threads}),
    }
    return on_cpu[PROVIDER.value_in(target)]


def require(provider: Provider) -> None:
    if provider[0] not in ort.get_available_providers():
        raise Unavailable(f"this build of ONNX Runtime {ort.__version__} has no {_title(provider)}")


def _title(provider: Provider) -> str:
    return provider[0].removesuffix("ExecutionProvider")


def forbid_the_cpu(options: ort.SessionOptions) -> None:
    """Turn off the fallback that gives the CPU every node that the provider turns down."""
    options.add_session_config_entry(_NO_CPU, "1")


def open_session(
    model: bytes | str,
    target: Target,
    options: ort.SessionOptions,
    provider: Provider | None = None,
    disabled_passes: Collection[str] = (),
) -> ort.InferenceSession:
    provider = provider or provider_for(target)
    options.intra_op_num_threads = target.threads
    options.inter_op_num_threads = 1
    session = ort.InferenceSession(
        model, options, [provider], enable_fallback=False, disabled_optimizers=set(disabled_passes)
    )
    session.disable_fallback()
    session._model_bytes = None  # a copy of the weights, which only the fallback would read
    # It drops a provider whose libraries do not load, and goes on without an error.
    if provider[0] not in session.get_providers():
        raise Unavailable(
            f"ONNX Runtime could not start {_title(provider)}, and fell back to the CPU"
        )
    return session


def open_unoptimized(
    model: bytes | str, target: Target, options: ort.SessionOptions
) -> ort.InferenceSession:
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return open_session(model, target, options)


@contextmanager
def refusing(action: str) -> Iterator[None]:
    try:
        yield
    except _REFUSALS as error:
        reason = _SOURCE_LINE.sub("", _PREAMBLE.sub("", " ".join(str(error).split()))).strip()
        if re.search("bad_alloc|[Ff]ailed to allocate|out of memory|ALLOC_FAILED", reason):
            raise
        if "fallback to CPU EP has been explicitly disabled" in reason:
            reason = "it would leave some nodes to the CPU"
        raise Unsupported(f"ONNX Runtime cannot {action}: {reason[:300]}") from error

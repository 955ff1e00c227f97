"""TensorFlow's backends, and the tested pins that install it."""

from samegraph.backends.definition import DistributedSupport, ReleaseSeries
from samegraph.config.replication import VARIABLE_UPDATES
from samegraph.environments.recipes import CudaSupport, Framework, Recipe

from ..common.definitions import for_both_modes, for_inference
from ..common.pins import (
    AMPERE,
    APPLE_SILICON,
    CUBLAS_12,
    CUDA_12,
    HOPPER,
    KERAS,
    LINUX_AND_APPLE_SILICON,
    ML_DTYPES,
    NEWER_CUDNN,
    ONLY_X86_LINUX,
    PASCAL,
    TURING,
    VOLTA,
)

TENSORFLOW_METAL = "tensorflow-metal==1.2.0"
_X86_LINUX = "sys_platform == 'linux' and platform_machine == 'x86_64'"
_NOT_X86_LINUX = "sys_platform != 'linux' or platform_machine != 'x86_64'"


def tensorflow_on_cpu(version: str) -> tuple[str, ...]:
    return (f"tensorflow-cpu{version}; {_X86_LINUX}", f"tensorflow{version}; {_NOT_X86_LINUX}")


_TENSORFLOW_GPU = ("tensorflow[and-cuda]==2.22.0", KERAS, ML_DTYPES)
TENSORFLOW = Framework(
    "tensorflow",
    ("tensorflow",),
    {
        "cpu": Recipe(
            "tensorflow",
            (*tensorflow_on_cpu("==2.22.0"), KERAS, ML_DTYPES),
            newest_python=13,
            platforms=LINUX_AND_APPLE_SILICON,
        ),
        # It has only a CUDA 12 build. This is that with the cuDNN of the others' CUDA 13 builds.
        "cuda": Recipe(
            "tensorflow-cuda",
            (*_TENSORFLOW_GPU, f"nvidia-cudnn-cu12=={NEWER_CUDNN}", CUBLAS_12),
            newest_python=13,
            # Blackwell's drivers refuse its PTX.
            cuda=CudaSupport(13, (TURING, AMPERE), (HOPPER,)),
            platforms=ONLY_X86_LINUX,
        ),
        # Apple's plug-in does not load into the later releases.
        "mps": Recipe(
            "tensorflow-metal",
            ("tensorflow==2.18.1", TENSORFLOW_METAL, KERAS),
            newest_python=12,
            platforms=APPLE_SILICON,
        ),
    },
    # By itself TensorFlow turns oneDNN on only for some processors.
    {"TF_ENABLE_ONEDNN_OPTS": "1"},
    older_cuda=Recipe(
        "tensorflow-cuda12",
        (*_TENSORFLOW_GPU, *CUDA_12),
        newest_python=13,
        cuda=CudaSupport(12, (PASCAL, VOLTA, AMPERE), (HOPPER,)),
        platforms=ONLY_X86_LINUX,
    ),
)
ONNX_TF = Framework(
    "onnx-tf",
    ("tensorflow", "onnx", "onnx_tf"),
    {
        "cpu": Recipe(
            "onnx-tf",
            (
                *("onnx-tf==1.10.0", "tensorflow-cpu==2.14.1", "onnx==1.14.1", "numpy==1.26.4"),
                *("tensorflow-probability==0.22.1", "setuptools==84.2.1"),
            ),
            newest_python=11,
            platforms=ONLY_X86_LINUX,
        )
    },
    TENSORFLOW.variables,
)
# TensorFlow's parameter server across hosts is asynchronous, and so computes something else.
_STRATEGIES = DistributedSupport(
    "runners.tensorflow.distributed", VARIABLE_UPDATES, has_heartbeats=True
)
BACKENDS = {
    "tensorflow": for_both_modes(
        TENSORFLOW, "tensorflow", "tensorflow.runner", _STRATEGIES, generates=True
    ),
    "tensorflow+xla": for_both_modes(
        TENSORFLOW, "tensorflow.for_xla", "tensorflow.xla", _STRATEGIES
    ),
    "tensorflow+onnx-tf": for_inference(ONNX_TF, "onnx_tf", "tensorflow.runner"),
}


def _release_packages(device: str, version: str) -> tuple[str, ...]:
    if device == "mps":
        return (f"tensorflow{version}", TENSORFLOW_METAL)
    on_cuda = (f"tensorflow[and-cuda]{version}",)
    return on_cuda if device == "cuda" else tensorflow_on_cpu(version)


_DIFFERENTIATES = """
import tensorflow as tf

model = tf.saved_model.load(".")
tensors = [tf.constant(array) for array in inputs]
wanted = [tensors[position] for position in WITH_RESPECT_TO]
with tf.GradientTape() as tape:
    tape.watch(wanted)
    loss = model(*tensors)
gradients = tape.gradient(loss, wanted, unconnected_gradients="zero")
outputs = [tf.convert_to_tensor(gradient) for gradient in gradients]
"""
RELEASES = ReleaseSeries(
    TENSORFLOW,
    "2.13",
    _release_packages,
    "2.18",
    python_3_12_from="2.16",
    differentiates_export=_DIFFERENTIATES,
)

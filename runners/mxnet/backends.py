"""MXNet's backends, and the tested pins that install it."""

from samegraph.backends.definition import DistributedSupport
from samegraph.config.replication import VARIABLE_UPDATES
from samegraph.environments.recipes import CudaSupport, Framework, Recipe

from ..common.definitions import for_both_modes, for_inference
from ..common.pins import AMPERE, CUDA_11, MAXWELL, ONLY_X86_LINUX, PASCAL, VOLTA

_MXNET_LIBRARIES = ("libgomp.so.1", "libquadmath.so.0")
MXNET = Framework(
    "mxnet",
    ("mxnet",),
    {
        "cpu": Recipe(
            "mxnet",
            ("mxnet==1.9.1", "numpy==1.23.5"),
            newest_python=11,
            system_libraries=_MXNET_LIBRARIES,
            # Its wheel for Arm Linux needs Arm's own libraries, and does not load without them.
            platforms=ONLY_X86_LINUX,
        ),
        "cuda": Recipe(
            "mxnet-cuda",
            (
                "mxnet-cu117==1.9.1",
                "numpy==1.23.5",
                *CUDA_11,
                "nvidia-cusolver-cu11==11.4.1.48",
                "nvidia-cusparse-cu11==11.7.5.86",
                "nvidia-nccl-cu11==2.21.5",
                "nvidia-nvtx-cu11==11.8.86",
            ),
            newest_python=11,
            system_libraries=_MXNET_LIBRARIES,
            cuda=CudaSupport(11, (MAXWELL, PASCAL, VOLTA, AMPERE)),
            platforms=ONLY_X86_LINUX,
        ),
    },
    # cuDNN's fastest algorithm, as in the others. In 1.9.1 it is 2 that limits the workspace.
    {"MXNET_CUDNN_AUTOTUNE_DEFAULT": "1"},
)
_KVSTORE = DistributedSupport("runners.mxnet.distributed", VARIABLE_UPDATES, VARIABLE_UPDATES)
BACKENDS = {
    "mxnet": for_both_modes(MXNET, "mxnet", "mxnet.runner", _KVSTORE),
    "mxnet+cudagraphs": for_inference(MXNET, "mxnet", "mxnet.cudagraphs", "cuda"),
}

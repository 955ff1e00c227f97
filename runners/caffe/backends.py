"""Caffe's backends, and the tested pins that install it."""

from samegraph.environments.recipes import Framework, Recipe

from ..common.definitions import for_both_modes
from ..common.pins import ONLY_X86_LINUX

_CAFFE = Recipe(
    "caffe",
    (),
    newest_python=8,
    conda=(
        *("python==3.8.15", "numpy==1.23.5", "protobuf==3.12.4", "libprotobuf==3.12.4"),
        *("libopencv==4.3.0", "boost==1.72.0", "glog==0.4.0", "gflags==2.2.2", "hdf5==1.10.6"),
        *("leveldb==1.23", "lmdb==0.9.35", "snappy==1.1.10", "six==1.16.0"),
        *("libblas * *openblas", "libopenblas==0.3.34"),
    ),
    conda_alone=("caffe==1.0 py38h651ffd7_210",),
    platforms=ONLY_X86_LINUX,
)
CAFFE = Framework(
    "caffe",
    ("caffe",),
    {"cpu": _CAFFE},
    {"GLOG_minloglevel": "1"},
    is_apart=True,
    has_legacy_python=True,
)
BACKENDS = {"caffe": for_both_modes(CAFFE, "caffe", "caffe.runner")}

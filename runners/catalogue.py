"""The backends of all frameworks, in the order in which `list backends` shows them."""

from .caffe import backends as caffe
from .cntk import backends as cntk
from .dl4j import backends as dl4j
from .executorch import backends as executorch
from .iree import backends as iree
from .jax import backends as jax
from .keras import backends as keras
from .litert import backends as litert
from .mxnet import backends as mxnet
from .onnxruntime import backends as onnxruntime
from .opencv import backends as opencv
from .openvino import backends as openvino
from .pytorch import backends as pytorch
from .tensorflow import backends as tensorflow

_FRAMEWORKS = (
    *(pytorch, tensorflow, mxnet, onnxruntime, openvino, jax, keras),
    *(opencv, litert, executorch, iree),
    *(caffe, cntk, dl4j),
)
BACKENDS = {name: each for module in _FRAMEWORKS for name, each in module.BACKENDS.items()}
_WITH_RELEASES = (pytorch, tensorflow, jax, onnxruntime, openvino)
SERIES = {x.RELEASES.framework.name: x.RELEASES for x in _WITH_RELEASES}
REFERENCE, LOADER = pytorch.REFERENCE, pytorch.LOADER

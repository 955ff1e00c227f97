"""What the zoo holds. Imports no framework, so that listing it is instant."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Network:
    factory: str
    """`module:callable`; a module with a leading dot is in this folder."""
    family: str
    source: str
    input_shape: tuple[int, ...]
    """Of one sample."""
    parameters: int
    cpu_batch: int
    gpu_batch: int
    loss: str = "softmax cross-entropy"


_IMAGENET = (3, 224, 224)
_TORCHVISION = ("cnn", "torchvision", _IMAGENET)

NETWORKS = {
    "googlenet": Network(
        ".googlenet:GoogLeNet", "cnn", "convnet-benchmarks", _IMAGENET, 6_998_552, 4, 128
    ),
    "alexnet": Network("torchvision.models:alexnet", *_TORCHVISION, 61_100_840, 8, 128),
    "vgg16": Network("torchvision.models:vgg16", *_TORCHVISION, 138_357_544, 2, 32),
    "resnet50": Network("torchvision.models:resnet50", *_TORCHVISION, 25_557_032, 4, 32),
    "mobilenet_v2": Network("torchvision.models:mobilenet_v2", *_TORCHVISION, 3_504_872, 8, 128),
    "lenet": Network(".small:lenet", "cnn", "Caffe", (1, 28, 28), 431_080, 64, 256),
    "mlp_small": Network(".small:mlp_small", "mlp", "dl4j-benchmark", (256,), 673_312, 64, 256),
    "rnn_small": Network(".small:SmallRnn", "rnn", "dl4j-benchmark", (128, 256), 1_060_896, 8, 64),
}

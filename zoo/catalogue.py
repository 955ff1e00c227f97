"""What the zoo holds. Imports no framework, so that listing it is instant."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Network:
    factory: str
    """`module:callable`; a module with a leading dot is in this folder."""
    source: str
    input_shape: tuple[int, ...]
    """Of one sample."""
    parameters: int
    cpu_batch: int
    gpu_batch: int
    loss: str = "softmax cross-entropy"


_IMAGENET = (3, 224, 224)

NETWORKS = {
    "googlenet": Network(
        ".googlenet:GoogLeNet", "convnet-benchmarks", _IMAGENET, 6_998_552, 4, 128
    ),
    "alexnet": Network("torchvision.models:alexnet", "torchvision", _IMAGENET, 61_100_840, 8, 128),
    "vgg16": Network("torchvision.models:vgg16", "torchvision", _IMAGENET, 138_357_544, 2, 32),
    "resnet50": Network("torchvision.models:resnet50", "torchvision", _IMAGENET, 25_557_032, 4, 32),
    "lenet": Network(".small:lenet", "Caffe", (1, 28, 28), 431_080, 64, 256),
    "mlp_small": Network(".small:mlp_small", "dl4j-benchmark", (256,), 673_312, 64, 256),
}

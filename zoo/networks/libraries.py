"""torchvision's and timm's networks, fitted to an input and a number of classes."""

import difflib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from samegraph.errors import BadModel
from samegraph.graph.shapes import Shape

_USUAL_SIDES = (224, 224)


def _check_known(library: str, name: str, known: Iterable[str]) -> None:
    if name not in (names := list(known)):
        close = difflib.get_close_matches(name, names, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise BadModel(f"{library} has no classifier {name!r}{hint}")


def check_torchvision_name(name: str) -> None:
    from torchvision import models

    _check_known("torchvision", name, models.list_models(models))


def dense_prediction_names() -> list[str]:
    """The names of torchvision's detection and segmentation models."""
    from torchvision import models

    return [*models.list_models(models.detection), *models.list_models(models.segmentation)]


def check_timm_name(name: str) -> None:
    """A name with a tag must be that of trained weights."""
    import timm

    _check_known("timm", name, timm.list_pretrained() if "." in name else timm.list_models())


def from_torchvision(shape: Shape, classes: int, name: str, **settings: Any) -> nn.Module:
    from torchvision import models

    check_torchvision_name(name)
    if name.startswith("vit_"):
        if shape[1] != shape[2] or shape[1] % int(name.rpartition("_")[2]):
            raise BadModel("its input must be square, and a whole number of patches wide")
        settings["image_size"] = shape[1]
    network = models.get_model(name, num_classes=classes, **settings)
    if shape[0] != 3:
        first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        first.in_channels, (filters, _, *kernel) = shape[0], first.weight.shape
        first.weight = nn.Parameter(torch.zeros(filters, shape[0], *kernel))
    if isinstance(network, models.AlexNet | models.VGG) and shape[1:] != _USUAL_SIDES:
        _fit_dense_layer(network, shape)
    return network


def _fit_dense_layer(network: nn.Module, shape: Shape) -> None:
    """Fit the classifier to the input's size, as Keras does.

    torchvision would instead stretch the features with a pool that ONNX lacks.
    """
    network.avgpool = nn.Identity()
    width = network.features(torch.zeros(1, *shape)).numel()
    index = next(n for n, layer in enumerate(network.classifier) if isinstance(layer, nn.Linear))
    network.classifier[index] = nn.Linear(width, network.classifier[index].out_features)


def from_timm(shape: Shape, classes: int, name: str) -> nn.Module:
    import timm

    return timm.create_model(name, num_classes=classes, in_chans=shape[0])

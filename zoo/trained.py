"""Trained weights from torchvision and from timm."""

import torch
from torch import nn

from samegraph.errors import BadModel, summary
from samegraph.graph.shapes import format_shape

from .hub import timm_file


def load_trained(network: nn.Module, weights: str) -> None:
    """Copy trained weights into the network. A head for other classes stays as it is.

    `weights` is torchvision:NAME or timm:NAME.TAG.
    """
    library, _, name = weights.partition(":")
    try:
        trained = _from_timm(name) if library == "timm" else _from_torchvision(name)
    except OSError as error:
        raise BadModel(f"the weights {weights} could not be fetched ({summary(error)})") from error
    own = network.state_dict()
    for key, tensor in own.items():
        given = trained.get(key)
        if given is not None and given.shape == tensor.shape:
            tensor.copy_(given)
        elif given is None and tensor.is_floating_point():
            raise BadModel(f"the weights {weights} lack {key}")
        elif given is not None and given.shape[1:] != tensor.shape[1:]:
            shapes = (
                f"{format_shape(given.shape)}, and this input needs {format_shape(tensor.shape)}"
            )
            raise BadModel(f"the trained {key} is {shapes}")


def _from_timm(name: str) -> dict[str, torch.Tensor]:
    from safetensors.torch import load_file

    return dict(load_file(timm_file(name)))


def _from_torchvision(name: str) -> dict[str, torch.Tensor]:
    from torchvision import models

    settings = {"progress": False, "check_hash": True, "weights_only": True}
    return dict(models.get_model_weights(name).DEFAULT.get_state_dict(**settings))

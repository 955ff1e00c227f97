"""Draws classifiers from torchvision's and timm's lists, in a Python that has both."""

import random
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import timm
import torch
from torchvision import models

_MAX_PARAMETERS, _LARGEST_SIDE = 30_000_000, 256  # so that two cores verify one in a few minutes


def _small(names: list[str], build: Callable[[str], Any], seed: int) -> Iterator[str]:
    for name in random.Random(seed).sample(sorted(names), len(names)):
        try:
            with torch.device("meta"):
                network = build(name)
        except (RuntimeError, NotImplementedError):  # its constructor reads a tensor's values
            network = build(name)
        side = getattr(network, "pretrained_cfg", {}).get("input_size", (0,))[-1]
        if side <= _LARGEST_SIDE and sum(map(torch.numel, network.parameters())) <= _MAX_PARAMETERS:
            yield name


class Service:
    def draw(self, seed: int, count: int) -> list[str]:
        """Half from each library, as `--model` names them."""
        libraries = {
            "torchvision": _small(models.list_models(models), models.get_model, seed),
            "timm": _small(timm.list_models(), timm.create_model, seed),
        }
        return [
            f"{k}:{name}" for k, names in libraries.items() for name in islice(names, count // 2)
        ]

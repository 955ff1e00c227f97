"""A correct backend whose 3x3 and 5x5 convolutions round as Winograd's algorithm does in float32.

It is PyTorch's converter and runner, with `conv2d` replaced while a program runs.
"""

import numpy as np

from samegraph.backends.definition import Backend, RunnerSpec
from samegraph.plugins import load_plugin
from samegraph.runners.pytorch.backends import PYTORCH

_POINTS = {3: (0, 1, -1, 2, -2), 5: (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 3, -3, 1 / 3, -1 / 3)}
"""Of interpolation, besides infinity. They give tiles of 4x4 and of 8x8 outputs."""


def _evaluation(points, terms):
    """The matrix that evaluates a polynomial with so many terms at the points and at infinity."""
    return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])


def _convolve(x, w, bias, strides, pads, dilations, groups):
    import torch

    side = w.shape[2]
    if side not in _POINTS or (w.shape[3], *strides, *dilations, groups) != (side, 1, 1, 1, 1, 1):
        return torch.conv2d(x, w, bias, strides, pads, dilations, groups)
    points = _POINTS[side]
    span = len(points) + 1
    tile = span - side + 1
    matrices = _evaluation(points, tile).T, _evaluation(points, side), _evaluation(points, span)
    to_output, of_filter, of_input = (
        torch.tensor(m, dtype=x.dtype) for m in (*matrices[:2], np.linalg.inv(matrices[2]).T)
    )
    height, width = (n + 2 * pad - side + 1 for n, pad in zip(x.shape[2:], pads, strict=True))
    widths = pads[1], pads[1] + -width % tile, pads[0], pads[0] + -height % tile
    tiles = torch.nn.functional.pad(x, widths).unfold(2, span, tile).unfold(3, span, tile)
    products = torch.einsum(
        "ncyxij,ocij->noyxij", of_input @ tiles @ of_input.T, of_filter @ w @ of_filter.T
    )
    y = (to_output @ products @ to_output.T).transpose(3, 4).flatten(4).flatten(2, 3)
    y = y[:, :, :height, :width]
    return y if bias is None else y + bias[:, None, None]


def configure(target):
    return load_plugin("runners.pytorch.runner").configure(target)


def create(program, target):
    import torch

    class Winograd(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return (_convolve if function is torch.conv2d else function)(
                *arguments, **keywords or {}
            )

    runner = load_plugin("runners.pytorch.runner").create(program, target)
    plain = runner.forward

    def forward():
        with Winograd():
            plain()

    runner.forward = forward
    return runner


BACKEND = Backend("converters.pytorch.from_graph", {"train": RunnerSpec(PYTORCH, __file__)})

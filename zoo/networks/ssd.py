"""The single-shot detector (arXiv 1512.02325) on ResNet-34, as in tf_cnn_benchmarks."""

import torch
from torch import nn

from samegraph.graph.shapes import Shape

from .libraries import from_torchvision

# For each of the six feature maps: its channels, and its anchors at each position.
_CHANNELS = (256, 512, 512, 256, 256, 256)
_ANCHORS = (4, 6, 6, 6, 4, 4)
# For the block before each map but the first: its bottleneck's width, its stride and its padding.
_BLOCKS = ((256, 2, 1), (256, 2, 1), (128, 2, 1), (128, 1, 0), (128, 1, 0))


def _backbone(shape: Shape) -> nn.Module:
    """ResNet-34 up to its third stage, which here does not halve the image."""
    net = from_torchvision(shape, 1, "resnet34")
    net.layer3[0].conv1.stride = net.layer3[0].downsample[0].stride = (1, 1)
    stem = net.conv1, net.bn1, net.relu, net.maxpool
    return nn.Sequential(*stem, net.layer1, net.layer2, net.layer3)


def _block(channels: int, filters: int, bottleneck: int, stride: int, pad: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, bottleneck, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(bottleneck, filters, 3, stride, pad),
        nn.ReLU(inplace=True),
    )


class Head(nn.Module):
    """Predicts `width` numbers for each anchor of all the feature maps."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, anchors * width, 3, padding=1)
            for channels, anchors in zip(_CHANNELS, _ANCHORS, strict=True)
        )

    def forward(self, maps: list[torch.Tensor]) -> torch.Tensor:
        pairs = zip(self.convs, maps, strict=True)
        by_position = [conv(x).permute(0, 2, 3, 1).flatten(1) for conv, x in pairs]
        return torch.cat(by_position, dim=1).unflatten(1, (-1, self.width))


class Ssd(nn.Module):
    """Gives each anchor's logits and box offsets. There is no non-maximum suppression."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.backbone = _backbone(shape)
        self.blocks = nn.ModuleList(
            _block(_CHANNELS[n], _CHANNELS[n + 1], *sizes) for n, sizes in enumerate(_BLOCKS)
        )
        self.logits = Head(classes)
        self.boxes = Head(4)

    def output_layers(self) -> list[nn.Module]:
        return [*self.logits.convs, *self.boxes.convs]

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        maps = [self.backbone(images)]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return self.logits(maps), self.boxes(maps)

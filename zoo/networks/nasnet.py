"""NASNet-A Mobile (arXiv 1707.07012), from the cells of timm, which has only the large network."""

import torch
from timm.models import nasnet
from torch import nn

from samegraph.graph.shapes import Shape

_STEM, _FILTERS, _CELLS_PER_STAGE = 32, 44, 4
_PADDING = "same"


class NasnetMobile(nn.Module):
    """Each cell reads the two before it. There is no auxiliary head."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(shape[0], _STEM, 3, 2, bias=False)
        self.bn = nn.BatchNorm2d(_STEM, eps=1e-3)
        self.stem1 = nasnet.CellStem0(_STEM, _FILTERS // 4, _PADDING)
        self.stem2 = nasnet.CellStem1(_STEM, _FILTERS // 2, _PADDING)
        self.cells = nn.ModuleList()
        # The channels of the last two cells. A reduction cell joins four branches, and others six.
        before, last = _FILTERS, 2 * _FILTERS
        for stage in range(3):
            filters = _FILTERS * 2**stage
            if stage:
                self.cells.append(nasnet.ReductionCell0(before, filters, last, filters, _PADDING))
                before, last = last, 4 * filters
            self.cells.append(nasnet.FirstCell(before, filters // 2, last, filters, _PADDING))
            before, last = last, 6 * filters
            for _ in range(_CELLS_PER_STAGE - 1):
                self.cells.append(nasnet.NormalCell(before, filters, last, filters, _PADDING))
                before = last
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.dropout = nn.Dropout(0.5)
        self.fc = nn.Linear(last, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.bn(self.conv(images))
        before = self.stem1(x)
        last = self.stem2(x, before)
        for cell in self.cells:
            before, last = last, cell(last, before)
        return self.fc(self.dropout(self.pool(last.relu()).flatten(1)))

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 6


def unit(channels, filters, size, stride=1, groups=1):
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.reduce, self.spatial, self.restore = (
            unit(96, 48, 1, groups=3),
            unit(48, 48, 3, groups=48),
            unit(48, 96, 1, groups=3),
        )

    def forward(self, x):
        out = F.relu(self.reduce(x))
        batch, channels, height, width = out.size()
        out = (
            out.view(batch, 3, channels // 3, height, width).transpose(1, 2).contiguous().view(batch, -1, height, width)
        )
        return F.relu(self.restore(self.spatial(out)) + x)


def get_inputs():
    return [torch.rand(batch_size, 96, 36, 36)]


def get_init_inputs():
    return []

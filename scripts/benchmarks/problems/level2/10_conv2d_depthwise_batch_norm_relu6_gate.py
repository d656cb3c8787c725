import torch
import torch.nn.functional as F
from torch import nn

batch_size = 8
channels, filters = 72, 72


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3, padding=1, groups=channels)
        self.norm = nn.BatchNorm2d(filters)

    def forward(self, x):
        x = F.relu6(self.norm(self.conv(x)))
        return x * F.hardsigmoid(F.adaptive_avg_pool2d(x, 1))


def get_inputs():
    return [torch.rand(batch_size, channels, 56, 56)]


def get_init_inputs():
    return [channels, filters]

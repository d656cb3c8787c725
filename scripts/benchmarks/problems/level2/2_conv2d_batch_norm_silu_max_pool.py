import torch
import torch.nn.functional as F
from torch import nn

batch_size = 12
channels, filters = 12, 48


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3, padding=1)
        self.norm = nn.BatchNorm2d(filters)

    def forward(self, x):
        return F.max_pool2d(F.silu(self.norm(self.conv(x))), 2)


def get_inputs():
    return [torch.rand(batch_size, channels, 56, 56)]


def get_init_inputs():
    return [channels, filters]

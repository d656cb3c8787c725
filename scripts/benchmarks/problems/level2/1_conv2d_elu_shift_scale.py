import torch
import torch.nn.functional as F
from torch import nn

batch_size = 16
channels, filters = 3, 24


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3)
        self.shift = nn.Parameter(torch.randn(filters, 1, 1))

    def forward(self, x):
        return (F.elu(self.conv(x)) + self.shift) * 0.7


def get_inputs():
    return [torch.rand(batch_size, channels, 72, 72)]


def get_init_inputs():
    return [channels, filters]

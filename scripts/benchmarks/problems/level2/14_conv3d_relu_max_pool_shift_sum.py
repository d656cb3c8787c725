import torch
import torch.nn.functional as F
from torch import nn

batch_size = 6
channels, filters = 10, 32


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv3d(channels, filters, 3, padding=1)
        self.shift = nn.Parameter(torch.randn(filters, 1, 1, 1))

    def forward(self, x):
        x = F.max_pool3d(torch.relu(self.conv(x)), 2)
        return torch.sum(x + self.shift, dim=1)


def get_inputs():
    return [torch.rand(batch_size, channels, 12, 26, 26)]


def get_init_inputs():
    return [channels, filters]

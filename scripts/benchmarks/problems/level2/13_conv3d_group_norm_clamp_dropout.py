import torch
from torch import nn

batch_size = 8
channels, filters = 3, 24


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv3d(channels, filters, 3)
        self.norm = nn.GroupNorm(4, filters)
        self.dropout = nn.Dropout(0.3)

    def forward(self, x):
        return self.dropout(torch.clamp(self.norm(self.conv(x)), -1.0, 2.0))


def get_inputs():
    return [torch.rand(batch_size, channels, 12, 28, 28)]


def get_init_inputs():
    return [channels, filters]

import torch
from torch import nn

batch_size = 6
channels, filters = 3, 40


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv3d(channels, filters, (3, 5, 3), bias=False)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 14, 32, 32)]


def get_init_inputs():
    return [channels, filters]

import torch
from torch import nn

batch_size = 8
channels, filters = 56, 96


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 1, bias=False)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 52, 52)]


def get_init_inputs():
    return [channels, filters]

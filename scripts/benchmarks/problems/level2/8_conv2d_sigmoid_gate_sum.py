import torch
from torch import nn

batch_size = 16
channels, filters = 3, 20


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 4, stride=2)
        self.gain = nn.Parameter(torch.randn(1, filters, 1, 1))

    def forward(self, x):
        x = self.conv(x)
        x = x * torch.sigmoid(x * self.gain)
        return x.sum(dim=[1, 2, 3])


def get_inputs():
    return [torch.rand(batch_size, channels, 128, 128)]


def get_init_inputs():
    return [channels, filters]

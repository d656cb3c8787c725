import torch
from torch import nn

batch_size = 10
channels = 32


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.InstanceNorm2d(channels)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 96, 96)]


def get_init_inputs():
    return [channels]

import torch
from torch import nn

batch_size = 10
channels = 48


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.GroupNorm(6, channels)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 80, 80)]


def get_init_inputs():
    return [channels]

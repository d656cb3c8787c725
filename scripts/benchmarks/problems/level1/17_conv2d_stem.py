import torch
from torch import nn

batch_size = 8
channels, filters = 3, 48


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 9, stride=4, padding=3)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 176, 176)]


def get_init_inputs():
    return [channels, filters]

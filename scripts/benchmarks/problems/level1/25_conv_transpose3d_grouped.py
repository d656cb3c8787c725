import torch
from torch import nn

batch_size = 6
channels, filters = 24, 24


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.ConvTranspose3d(channels, filters, 3, stride=2, padding=1, groups=4)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 8, 14, 18)]


def get_init_inputs():
    return [channels, filters]

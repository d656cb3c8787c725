import torch
from torch import nn

batch_size = 8
channels, filters = 48, 48


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 5, groups=channels, bias=False)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 72, 72)]


def get_init_inputs():
    return [channels, filters]

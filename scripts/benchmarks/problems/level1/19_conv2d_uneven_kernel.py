import torch
from torch import nn

batch_size = 8
channels, filters = 20, 36


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, (3, 7), padding=(1, 2), dilation=(2, 1), bias=False)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 56, 88)]


def get_init_inputs():
    return [channels, filters]

import torch
from torch import nn

batch_size = 8
channels, filters = 24, 56


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv1d(channels, filters, 5, stride=2, dilation=3, bias=False)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 6000)]


def get_init_inputs():
    return [channels, filters]

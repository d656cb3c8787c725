import torch
from torch import nn

batch_size = 8
channels, filters = 48, 24


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.ConvTranspose1d(channels, filters, 4, stride=2, padding=1, bias=False)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 3000)]


def get_init_inputs():
    return [channels, filters]

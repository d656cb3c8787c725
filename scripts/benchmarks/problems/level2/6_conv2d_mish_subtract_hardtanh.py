import torch
import torch.nn.functional as F
from torch import nn

batch_size = 12
channels, filters = 8, 48


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3)

    def forward(self, x):
        return F.hardtanh(F.mish(self.conv(x)) - 0.25, -0.4, 0.6)


def get_inputs():
    return [torch.rand(batch_size, channels, 58, 58)]


def get_init_inputs():
    return [channels, filters]

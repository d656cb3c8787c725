import torch
import torch.nn.functional as F
from torch import nn

batch_size = 12
channels, filters = 3, 21


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 5, padding=2)

    def forward(self, x):
        return F.max_pool2d(torch.tanh(self.conv(x)), 2).argmax(dim=1)


def get_inputs():
    return [torch.rand(batch_size, channels, 84, 84)]


def get_init_inputs():
    return [channels, filters]

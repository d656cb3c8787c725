import torch
import torch.nn.functional as F
from torch import nn

batch_size = 8
channels, filters = 48, 48


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3, padding=1, groups=4)

    def forward(self, x):
        return torch.logsumexp(F.hardswish(self.conv(x)) + x, dim=1, keepdim=True)


def get_inputs():
    return [torch.rand(batch_size, channels, 52, 52)]


def get_init_inputs():
    return [channels, filters]

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 12
channels, filters = 8, 40


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 5)
        self.norm = nn.GroupNorm(5, filters)

    def forward(self, x):
        return F.gelu(self.norm(self.conv(x))).mean(dim=(2, 3))


def get_inputs():
    return [torch.rand(batch_size, channels, 60, 60)]


def get_init_inputs():
    return [channels, filters]

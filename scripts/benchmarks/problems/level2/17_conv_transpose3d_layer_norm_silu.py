import torch
import torch.nn.functional as F
from torch import nn

batch_size = 6
channels, filters = 16, 24


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.ConvTranspose3d(channels, filters, 4, stride=2, padding=1)
        self.norm = nn.LayerNorm(32)

    def forward(self, x):
        return F.silu(self.norm(self.conv(x) + 0.1))


def get_inputs():
    return [torch.rand(batch_size, channels, 6, 12, 16)]


def get_init_inputs():
    return [channels, filters]

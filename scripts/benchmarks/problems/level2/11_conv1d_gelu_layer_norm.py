import torch
import torch.nn.functional as F
from torch import nn

batch_size = 8
channels, filters = 40, 128


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv1d(channels, filters, 3, stride=2)
        self.norm = nn.LayerNorm(filters)

    def forward(self, x):
        return self.norm(F.gelu(self.conv(x)).transpose(1, 2))


def get_inputs():
    return [torch.rand(batch_size, channels, 3000)]


def get_init_inputs():
    return [channels, filters]

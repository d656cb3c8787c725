import torch
from torch import nn

batch_size = 12
channels, filters = 48, 24


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.ConvTranspose2d(channels, filters, 4, stride=2, padding=1)
        self.norm = nn.BatchNorm2d(filters)

    def forward(self, x):
        return torch.tanh(self.norm(self.conv(x))) * 0.5 + 0.5


def get_inputs():
    return [torch.rand(batch_size, channels, 28, 28)]


def get_init_inputs():
    return [channels, filters]

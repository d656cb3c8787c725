import torch
from torch import nn

batch_size = 8
channels, filters = 40, 24


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.ConvTranspose2d(channels, filters, (3, 5), stride=2, padding=1, output_padding=1)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 36, 52)]


def get_init_inputs():
    return [channels, filters]

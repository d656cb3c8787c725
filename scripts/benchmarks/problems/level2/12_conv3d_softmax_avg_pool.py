import torch
import torch.nn.functional as F
from torch import nn

batch_size = 8
channels, filters = 3, 16


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv3d(channels, filters, 3)

    def forward(self, x):
        return F.avg_pool3d(torch.softmax(self.conv(x) / 0.5, dim=1), 2)


def get_inputs():
    return [torch.rand(batch_size, channels, 14, 30, 30)]


def get_init_inputs():
    return [channels, filters]

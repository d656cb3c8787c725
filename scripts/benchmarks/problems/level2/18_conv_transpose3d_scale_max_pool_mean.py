import torch
import torch.nn.functional as F
from torch import nn

batch_size = 8
channels, filters = 3, 16


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.ConvTranspose3d(channels, filters, 3, stride=2, padding=1)

    def forward(self, x):
        return F.adaptive_avg_pool3d(F.max_pool3d(self.conv(x) * 0.4, 3), 1).clamp(max=1.0)


def get_inputs():
    return [torch.rand(batch_size, channels, 8, 18, 18)]


def get_init_inputs():
    return [channels, filters]

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 8
channels, filters = 32, 64


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3)
        self.norm = nn.InstanceNorm2d(filters, affine=True)

    def forward(self, x):
        return F.avg_pool2d(F.leaky_relu(self.norm(self.conv(x)), 0.2), 3)


def get_inputs():
    return [torch.rand(batch_size, channels, 50, 50)]


def get_init_inputs():
    return [channels, filters]

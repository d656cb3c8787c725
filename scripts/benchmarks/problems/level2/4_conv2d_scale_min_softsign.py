import torch
import torch.nn.functional as F
from torch import nn

batch_size = 16
channels, filters = 3, 32


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3)

    def forward(self, x):
        x = self.conv(x) * 1.5
        x = torch.min(x, dim=1, keepdim=True)[0]
        return F.softsign(x)


def get_inputs():
    return [torch.rand(batch_size, channels, 64, 64)]


def get_init_inputs():
    return [channels, filters]

import torch
from torch import nn

batch_size = 6


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.AvgPool3d(3, stride=2, padding=1)

    def forward(self, x):
        return self.pool(x)


def get_inputs():
    return [torch.rand(batch_size, 12, 24, 32, 32)]


def get_init_inputs():
    return []

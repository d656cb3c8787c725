import torch
from torch import nn

batch_size = 8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.MaxPool2d(3, stride=2, padding=1, dilation=2)

    def forward(self, x):
        return self.pool(x)


def get_inputs():
    return [torch.rand(batch_size, 24, 96, 96)]


def get_init_inputs():
    return []

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 256
features, outputs = 1024, 1280


class Model(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)
        self.shift = nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return F.gelu(self.linear(x) * 1.25) + self.shift


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features, outputs]

import torch
from torch import nn

batch_size = 256
features, outputs = 896, 1152


class Model(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, features) * 0.03)

    def forward(self, x):
        return torch.cumsum(torch.relu(torch.matmul(x, self.weight.T)), dim=1) / 8


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features, outputs]

import torch
from torch import nn

batch_size = 384


class Model(nn.Module):
    def forward(self, x):
        return torch.cumsum(x.flip(1), dim=1).flip(1)


def get_inputs():
    return [torch.rand(batch_size, 5000)]


def get_init_inputs():
    return []

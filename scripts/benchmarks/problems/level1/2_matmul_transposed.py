import torch
from torch import nn

batch_size = 520


class Model(nn.Module):
    def forward(self, a, b):
        return torch.matmul(a.T, b.T)


def get_inputs():
    return [torch.rand(700, batch_size), torch.rand(610, 700)]


def get_init_inputs():
    return []

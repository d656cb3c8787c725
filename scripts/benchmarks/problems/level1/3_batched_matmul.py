import torch
from torch import nn

batch_size = 24


class Model(nn.Module):
    def forward(self, a, b):
        return torch.bmm(a, b)


def get_inputs():
    return [torch.rand(batch_size, 96, 192), torch.rand(batch_size, 192, 320)]


def get_init_inputs():
    return []

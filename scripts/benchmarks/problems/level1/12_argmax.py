import torch
from torch import nn

batch_size = 24


class Model(nn.Module):
    def forward(self, x):
        return torch.argmax(x, dim=1)


def get_inputs():
    return [torch.rand(batch_size, 320, 255)]


def get_init_inputs():
    return []

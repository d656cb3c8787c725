import torch
from torch import nn

batch_size = 640


class Model(nn.Module):
    def forward(self, a, b):
        return a @ b


def get_inputs():
    return [torch.rand(batch_size, 896), torch.rand(896, 512)]


def get_init_inputs():
    return []

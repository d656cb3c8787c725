import torch
from torch import nn

batch_size = 768


class Model(nn.Module):
    def forward(self, matrix, vector):
        return torch.matmul(matrix, vector)


def get_inputs():
    return [torch.rand(batch_size, 6144), torch.rand(6144, 1)]


def get_init_inputs():
    return []

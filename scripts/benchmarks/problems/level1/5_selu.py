import torch
import torch.nn.functional as F
from torch import nn

batch_size = 96


class Model(nn.Module):
    def forward(self, x):
        return F.selu(x)


def get_inputs():
    return [torch.rand(batch_size, 24576)]


def get_init_inputs():
    return []

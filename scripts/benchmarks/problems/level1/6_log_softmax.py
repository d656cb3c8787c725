import torch
import torch.nn.functional as F
from torch import nn

batch_size = 192


class Model(nn.Module):
    def forward(self, x):
        return F.log_softmax(x, dim=1)


def get_inputs():
    return [torch.rand(batch_size, 12000)]


def get_init_inputs():
    return []

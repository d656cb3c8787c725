import torch
import torch.nn.functional as F
from torch import nn

batch_size = 192
features, outputs = 1536, 1024


class Model(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, x):
        return torch.softmax(F.silu(self.norm(self.linear(x))), dim=1)


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features, outputs]

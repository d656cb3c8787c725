import torch
import torch.nn.functional as F
from torch import nn

batch_size = 256
features, outputs = 768, 1536


class Model(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)
        self.norm = nn.GroupNorm(24, outputs)

    def forward(self, x):
        x = F.leaky_relu(self.norm(self.linear(x)), 0.05)
        return x + x


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features, outputs]

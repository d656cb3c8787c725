import torch
import torch.nn.functional as F
from torch import nn

batch_size = 96
features, outputs = 2048, 1536


class Model(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)

    def forward(self, x):
        x = F.max_pool1d(self.linear(x).unsqueeze(1), 4).squeeze(1)
        return torch.tanh(x).sum(dim=1) * 0.25


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features, outputs]

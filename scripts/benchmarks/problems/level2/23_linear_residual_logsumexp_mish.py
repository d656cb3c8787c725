import torch
import torch.nn.functional as F
from torch import nn

batch_size = 320
features, outputs = 1024, 1024


class Model(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)

    def forward(self, x):
        return F.mish(torch.logsumexp(self.linear(x) + x.detach(), dim=1, keepdim=True))


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features, outputs]

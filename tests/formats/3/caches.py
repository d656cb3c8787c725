"""The model of the bundle beside this file: attention on a growing cache, and a log that it edits in place."""

import torch
import torch.nn.functional as F
from torch import nn


class Cache:
    def __init__(self, length):
        self.keys, self.values = (torch.linspace(-1, end, 32 * length).view(1, 2, length, 16) for end in (1, 2))
        self.log, self.steps = torch.zeros(8, 32), torch.zeros(1, dtype=torch.long)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)

    def forward(self, x, cache):
        q, k, v = (part.unflatten(-1, (2, 16)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        cache.keys, cache.values = torch.cat([cache.keys, k], 2), torch.cat([cache.values, v], 2)
        y = F.scaled_dot_product_attention(q, cache.keys, cache.values)
        cache.log.index_copy_(0, cache.steps, x[0, :1])
        cache.steps.add_(1)
        return y


def play(model, length):
    cache = Cache(length)
    return [model(torch.full((1, 1, 32), step / 3), cache) for step in range(3)], vars(cache)

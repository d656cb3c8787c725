import enum
import os

import torch
import torch.nn.functional as F
from torch import nn

GAINS = (2.0, 1.0)


class Pool(enum.Enum):
    MEAN = "mean"
    MAX = "max"


class Helpers:
    @staticmethod
    def squash(x, limit=3.0):
        return x.clamp(-limit, limit)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def shift(self, x):
        return x + 1

    def forward(self, x, pool):
        x = self.shift(self.linear(x))
        return x.mean(0) if pool is Pool.MEAN else x.amax(0)


class Model(nn.Module):
    """Many queries look at the steps of a track, of which a single point has none."""

    scale = 0.5

    def __init__(self):
        super().__init__()
        self.norm, self.head, self.pool = nn.LayerNorm(32), Head(), Pool.MEAN
        self.queries = nn.Parameter(torch.randn(70, 32))

    def forward(self, x):
        steps = x[1:] - x[:-1]
        assert steps.shape[1] == 32
        steps = steps.view(1, 1, x.shape[0] - 1, 32)
        y = F.scaled_dot_product_attention(self.queries[None, None], steps, steps)[0, 0]
        y = Helpers.squash(self.norm(y + self.queries)) * GAINS[0] * self.scale
        return self.head(-y if os.environ.get("TRACKS_NEGATED") else y, self.pool)

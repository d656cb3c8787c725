import torch
import torch.nn.functional as F
from torch import nn


class Cache:
    def __init__(self):
        self.keys, self.values, self.seen = None, None, 0


def rotate(x, cos, sin):
    return x * cos + torch.cat((-x[..., 8:], x[..., :8]), -1) * sin


class Model(nn.Module):
    """One decoder layer: four heads of 16, in two groups."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(64, eps=1e-6)
        self.query, self.key, self.value = (nn.Linear(64, width, bias=False) for width in (64, 32, 32))
        self.gate, self.up = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
        angles = torch.arange(64.0)[:, None] * 0.5 ** torch.arange(8.0).repeat(2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x, cache):
        batch, length, _ = x.shape
        normed = self.norm(x)
        q, k, v = (f(normed).view(batch, length, -1, 16).transpose(1, 2) for f in (self.query, self.key, self.value))
        cos, sin = (table[cache.seen : cache.seen + length].view(length, 16) for table in (self.cos, self.sin))
        q, k, is_first = rotate(q, cos, sin), rotate(k, cos, sin), cache.keys is None
        if not is_first:
            k, v = torch.cat([cache.keys, k], 2), torch.cat([cache.values, v], 2)
        cache.keys, cache.values, cache.seen = k, v, cache.seen + length
        y = F.scaled_dot_product_attention(q, k, v, is_causal=is_first, enable_gqa=True)
        y = y.transpose(1, 2).reshape(batch, length, 64)
        return x + F.silu(self.gate(y)) * self.up(y)


def play(model, x):
    """All tokens but two at once, and then one at a time."""
    cache = Cache()
    return [model(part, cache) for part in (x[:, :-2], x[:, -2:-1], x[:, -1:])], cache.keys, cache.values

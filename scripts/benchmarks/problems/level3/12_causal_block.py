import torch
from torch import nn

batch_size = 4
width = 192


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.register_buffer("visible", torch.ones(128, 128).tril())

    def forward(self, x):
        batch, length, width = x.shape
        parts = self.qkv(self.before_attention(x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, -1, 32).transpose(1, 2) for part in parts)
        scores = (q @ k.transpose(-2, -1) * 32**-0.5).masked_fill(self.visible[:length, :length] == 0, float("-inf"))
        x = x + self.mix((scores.softmax(dim=-1) @ v).transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.before_mlp(x))


def get_inputs():
    return [torch.rand(batch_size, 128, width)]


def get_init_inputs():
    return [width]

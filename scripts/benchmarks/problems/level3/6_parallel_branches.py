import torch
from torch import nn

batch_size = 6


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.point = nn.Conv2d(96, 32, 1)
        self.near = nn.Sequential(nn.Conv2d(96, 40, 1), nn.ReLU(), nn.Conv2d(40, 56, 3, padding=1))
        self.far = nn.Sequential(nn.Conv2d(96, 12, 1), nn.ReLU(), nn.Conv2d(12, 24, 5, padding=2))
        self.pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.Conv2d(96, 16, 1))

    def forward(self, x):
        return torch.cat([self.point(x), self.near(x), self.far(x), self.pooled(x)], dim=1)


def get_inputs():
    return [torch.rand(batch_size, 96, 36, 36)]


def get_init_inputs():
    return []

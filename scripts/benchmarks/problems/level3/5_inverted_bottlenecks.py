import torch
from torch import nn

batch_size = 4


def unit(channels, filters, size, stride=1, groups=1):
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


class Block(nn.Module):
    def __init__(self, channels, filters, stride):
        super().__init__()
        wide, self.is_residual = 4 * channels, stride == 1
        self.expand = nn.Sequential(unit(channels, wide, 1), nn.ReLU6(), unit(wide, wide, 3, stride, wide), nn.ReLU6())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, wide, 1), nn.Sigmoid())
        self.project = unit(wide, filters, 1)

    def forward(self, x):
        wide = self.expand(x)
        out = self.project(wide * self.gate(wide))
        return out + x if self.is_residual else out


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(unit(3, 16, 3, 2), nn.Hardswish(), Block(16, 24, 2), Block(24, 24, 1))
        self.layers.extend([Block(24, 40, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 20)])

    def forward(self, x):
        return self.layers(x)


def get_inputs():
    return [torch.rand(batch_size, 3, 96, 96)]


def get_init_inputs():
    return []

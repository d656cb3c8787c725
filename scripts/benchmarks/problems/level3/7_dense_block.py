import torch
import torch.nn.functional as F
from torch import nn

batch_size = 6


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.Conv2d(width, 16, 3, padding=1, bias=False))
            for width in range(24, 88, 16)
        )

    def forward(self, x):
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return F.avg_pool2d(x, 2)


def get_inputs():
    return [torch.rand(batch_size, 24, 40, 40)]


def get_init_inputs():
    return []

import torch
from torch import nn

batch_size = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv3d(3, 16, 3, padding=1), nn.BatchNorm3d(16), nn.ReLU(), nn.MaxPool3d((1, 2, 2))),
            *(nn.Conv3d(16, 32, 3, padding=1), nn.BatchNorm3d(32), nn.ReLU(), nn.AdaptiveAvgPool3d(1)),
            *(nn.Flatten(), nn.Linear(32, 12)),
        )

    def forward(self, x):
        return self.layers(x)


def get_inputs():
    return [torch.rand(batch_size, 3, 8, 40, 40)]


def get_init_inputs():
    return []

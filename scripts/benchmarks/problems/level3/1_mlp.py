import torch
from torch import nn

batch_size = 96


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        layers = []
        for width, following in ((1200, 896), (896, 896), (896, 512), (512, 512)):
            layers += [nn.Linear(width, following), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(512, 40))

    def forward(self, x):
        return self.layers(x)


def get_inputs():
    return [torch.rand(batch_size, 1200)]


def get_init_inputs():
    return []

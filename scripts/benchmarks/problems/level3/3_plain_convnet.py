import torch
from torch import nn

batch_size = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        layers = []
        for width, following in ((3, 24), (24, 48), (48, 96), (96, 128)):
            layers += [nn.Conv2d(width, following, 3, padding=1), nn.ReLU(inplace=True)]
            layers += [nn.Conv2d(following, following, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 50))

    def forward(self, x):
        return self.layers(x)


def get_inputs():
    return [torch.rand(batch_size, 3, 64, 64)]


def get_init_inputs():
    return []

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 4


def stage(channels, filters):
    return nn.Sequential(nn.Conv2d(channels, filters, 3, padding=1), nn.BatchNorm2d(filters), nn.ReLU())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.merge = stage(3, 16), stage(16, 32), stage(32, 16)
        self.up, self.head = nn.ConvTranspose2d(32, 16, 2, stride=2), nn.Conv2d(16, 4, 1)

    def forward(self, x):
        skip = self.down(x)
        x = self.up(self.middle(F.max_pool2d(skip, 2)))
        return self.head(self.merge(torch.cat((x, skip), dim=1))).softmax(dim=1)


def get_inputs():
    return [torch.rand(batch_size, 3, 64, 96)]


def get_init_inputs():
    return []

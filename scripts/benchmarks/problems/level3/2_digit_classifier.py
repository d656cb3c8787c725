import torch
import torch.nn.functional as F
from torch import nn

batch_size = 96


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5)
        self.hidden, self.head = nn.Linear(320, 96), nn.Linear(96, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.first(x)), 2)
        x = F.max_pool2d(F.relu(self.second(x)), 2)
        return self.head(F.relu(self.hidden(x.view(x.size(0), -1))))


def get_inputs():
    return [torch.rand(batch_size, 1, 28, 28)]


def get_init_inputs():
    return []

import torch
import torch.nn.functional as F
from torch import nn

batch_size = 256
features, outputs = 640, 200


class Model(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.first = nn.Linear(features, 1536)
        self.second = nn.Linear(1536, outputs)

    def forward(self, x):
        return F.log_softmax(self.second(torch.sigmoid(self.first(x))), dim=1)


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features, outputs]

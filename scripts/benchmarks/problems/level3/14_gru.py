import torch
from torch import nn

batch_size = 10


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(64, 96, 2, bidirectional=True)

    def forward(self, x):
        return self.gru(x)[0]


def get_inputs():
    return [torch.rand(48, batch_size, 64)]


def get_init_inputs():
    return []

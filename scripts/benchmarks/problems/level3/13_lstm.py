import torch
from torch import nn

batch_size = 10


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(48, 128, 2, batch_first=True), nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def get_inputs():
    return [torch.rand(batch_size, 96, 48)]


def get_init_inputs():
    return []

import torch
from torch import nn

batch_size = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, 160, 12, stride=12), nn.Parameter(torch.randn(1, 64, 160))
        layer = nn.TransformerEncoderLayer(160, 4, 512, activation="gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(160, 30)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.encoder(tokens)[:, 0])


def get_inputs():
    return [torch.rand(batch_size, 3, 96, 96)]


def get_init_inputs():
    return []

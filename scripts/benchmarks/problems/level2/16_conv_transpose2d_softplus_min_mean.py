import torch
import torch.nn.functional as F
from torch import nn

batch_size = 8
channels, filters = 24, 40


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv = nn.ConvTranspose2d(channels, filters, 3)

    def forward(self, x):
        x = F.softplus(self.conv(x))
        x = torch.minimum(x, torch.tensor(0.8, device=x.device))
        return x.mean(dim=3, keepdim=True)


def get_inputs():
    return [torch.rand(batch_size, channels, 52, 52)]


def get_init_inputs():
    return [channels, filters]

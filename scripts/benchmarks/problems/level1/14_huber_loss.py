import torch
import torch.nn.functional as F
from torch import nn

batch_size = 256


class Model(nn.Module):
    def forward(self, predictions, targets):
        return F.huber_loss(predictions, targets)


def get_inputs():
    return [torch.rand(batch_size, 6000) * 3, torch.rand(batch_size, 6000)]


def get_init_inputs():
    return []

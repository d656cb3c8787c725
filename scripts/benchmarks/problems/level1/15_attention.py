import torch
import torch.nn.functional as F
from torch import nn

batch_size = 4


class Model(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


def get_inputs():
    return [torch.rand(batch_size, 6, 224, 64), torch.rand(batch_size, 6, 224, 64), torch.rand(batch_size, 6, 224, 64)]


def get_init_inputs():
    return []

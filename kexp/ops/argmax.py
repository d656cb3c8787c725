import dataclasses

import numpy as np
import torch

from kexp.ops import reduce


def argmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.argmax(dim)


OP = dataclasses.replace(
    reduce.OP,
    formula="the position along dim of the first NaN, or else of the first maximum",
    baseline=argmax,
    reference=np.argmax,
    inputs=reduce.along,
    scale=lambda arguments, outputs, precision: [np.zeros(())],
)

import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops import convolution
from kexp.ops.geometry import PerAxis
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments
from kexp.records import Case, Shape

OTHERS: convolution.Geometries = {
    "uneven_padding": ((2, 17, 8, 9), {"stride": 2, "padding": [0, 1, 1, 2]}),
    "only_padding": ((1, 2, 1, 1), {"kernel": 2, "padding": 3}),
}


def conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    channels_last: bool,
) -> torch.Tensor:
    """`padding` has one value for each axis, or those for all starts and then those for all ends."""
    x, rank = x.movedim(-1, 1) if channels_last else x, len(stride)
    if len(padding) > rank:
        x, padding = F.pad(x, [size for axis in reversed(range(rank)) for size in padding[axis::rank]]), (0,) * rank
    out = (F.conv1d, F.conv2d, F.conv3d)[rank - 1](x, weight, bias, stride, padding, dilation, groups)
    return out.movedim(1, -1) if channels_last else out


def reference(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
    channels_last: bool,
) -> np.ndarray:
    """Each tap gathers its pixels."""
    rank, kernel = len(stride), weight.shape[2:]
    edges = [(0, 0), *zip(padding[:rank], padding[-rank:], strict=True), (0, 0)]
    x = np.pad(convolution.channels_moved(x, channels_last), edges)
    size = tuple((np.array(x.shape[1:-1]) - np.multiply(dilation, np.array(kernel) - 1) - 1) // stride + 1)
    out = np.zeros((len(x), *size, len(weight))) + (0 if bias is None else bias)
    for tap in np.ndindex(kernel):
        matrices = weight[..., *tap].reshape(groups, -1, weight.shape[1]).swapaxes(1, 2)
        out += convolution.by_group(x[convolution.tap_slices(tap, size, stride, dilation)], matrices)
    return out if channels_last else np.moveaxis(out, -1, 1)


def filter_norms(weight: np.ndarray, groups: int) -> np.ndarray:
    return np.linalg.norm(weight.reshape(groups, len(weight) // groups, -1), axis=-1)


def inputs(
    sampler: Sampler,
    shape: Shape,
    out_channels: int,
    kernel: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    groups: int,
    has_bias: bool,
    channels_last: bool,
) -> Arguments:
    placement = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return convolution.sample(sampler, shape, has_bias, channels_last, out_channels=out_channels, **placement)


def cases(shape: Shape) -> list[Case]:
    return convolution.small_cases(convolution.PLAIN, OTHERS) + convolution.own_cases(shape)


OP = convolution.as_op(
    reference,
    filter_norms,
    formula="the sum over taps and channels of x[stride * pixel + dilation * tap - padding] * weight[tap], + bias",
    baseline=conv,
    inputs=inputs,
    cases=cases,
)

import numpy as np
import torch
import torch.nn.functional as F

from kexp.ops import convolution
from kexp.ops.geometry import PerAxis
from kexp.ops.inputs import Sampler
from kexp.ops.op import Arguments
from kexp.records import Case, Shape

OTHERS: convolution.Geometries = {
    "doubling": ((2, 17, 9, 20), {"stride": 2, "output_padding": 1}),
    "doubling_volume": ((1, 3, 5, 6, 7), {"kernel": 4, "stride": 2}),
    "gaps": ((1, 4, 5, 6), {"kernel": 2, "stride": [3, 4], "padding": 0, "output_padding": [2, 1]}),
    "dilated_past_the_stride": ((2, 6, 17), {"dilation": 3, "output_padding": 2}),
}


def conv_transpose(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    output_padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    channels_last: bool,
) -> torch.Tensor:
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(stride) - 1]
    out = function(
        x.movedim(-1, 1) if channels_last else x, weight, bias, stride, padding, output_padding, groups, dilation
    )
    return out.movedim(1, -1) if channels_last else out


def reference(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    stride: Shape,
    padding: Shape,
    output_padding: Shape,
    dilation: Shape,
    groups: int,
    channels_last: bool,
) -> np.ndarray:
    """Each tap scatters its products, and the padding is then cut off."""
    x, kernel = convolution.channels_moved(x, channels_last), weight.shape[2:]
    size = (np.array(x.shape[1:-1]) - 1) * stride + np.multiply(dilation, np.array(kernel) - 1) + 1 + output_padding
    out = np.zeros((len(x), *size, groups * weight.shape[1])) + (0 if bias is None else bias)
    for tap in np.ndindex(kernel):
        matrices = weight[..., *tap].reshape(groups, -1, weight.shape[1])
        out[convolution.tap_slices(tap, x.shape[1:-1], stride, dilation)] += convolution.by_group(x, matrices)
    out = out[:, *(slice(cut, length - cut) for cut, length in zip(padding, size, strict=True))]
    return out if channels_last else np.moveaxis(out, -1, 1)


def filter_norms(weight: np.ndarray, groups: int) -> np.ndarray:
    return np.linalg.norm(weight.reshape(groups, len(weight) // groups, weight.shape[1], -1), axis=(1, 3))


def inputs(
    sampler: Sampler,
    shape: Shape,
    out_channels: int,
    kernel: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
    has_bias: bool,
    channels_last: bool,
) -> Arguments:
    placement = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    placement |= {"out_channels": out_channels, "output_padding": output_padding}
    return convolution.sample(sampler, shape, has_bias, channels_last, **placement)


def cases(shape: Shape) -> list[Case]:
    return convolution.small_cases(convolution.PLAIN | {"output_padding": 0}, OTHERS) + convolution.own_cases(shape)


OP = convolution.as_op(
    reference,
    filter_norms,
    formula="out[stride * pixel + dilation * tap - padding] += x[pixel] @ weight[tap], starting from bias",
    baseline=conv_transpose,
    inputs=inputs,
    cases=cases,
)

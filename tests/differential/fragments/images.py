"""Convolutions, pooling, norms over channels, and reductions along any axis."""

from tests.differential.fragments.fragment import Fragment

# `h` as 4 channels of length x 4 pixels: a copy, a channels-last view, or a view that is neither.
IMAGE = """
        y = <<h.unflatten(2, (4, 4)).transpose(1, 2).contiguous() || h.unflatten(2, (4, 4)).permute(0, 3, 1, 2)
            || h.unflatten(2, (4, 4)).transpose(1, 2)>>"""
CONVOLVED = f"{IMAGE}\n        y = <<self.conv$(y) || self.conv$(y) || y>>"
CONV = "self.conv$ = nn.Conv2d(4, 4, 3, padding=1)"
BACK = """
        h = <<y.transpose(1, 2).flatten(2) || y.permute(0, 2, 3, 1).reshape(h.shape) || y.contiguous().view(h.shape)
            || y.view(h.shape)>>"""
# Any tensor with a batch axis, as 16 values for each sample.
ADDED = "\n        h = h + F.pad(y.flatten(1), (0, 16))[:, None, -32:][..., :16]"


def on_images(name, body, init="", **fields):
    return Fragment(name, body, f"{CONV}\n{init}".strip(), **fields)


IMAGES = [
    Fragment(
        "convolution of sequences",
        "h = self.conv$(h.mT<< || .contiguous()>>)<< || .relu()>>.mT",
        """
        self.conv$ = <<nn.Conv1d(16, 16, 3, padding=1) || nn.Conv1d(16, 16, 4, padding="same", groups=16)
            || nn.ConvTranspose1d(16, 16, 3, padding=1, bias=False)>>
        """,
        changes=("self.conv$.weight.data.mul_(2)", 'patch(self.conv$, "bias", None)'),
    ),
    on_images(
        "convolution",
        f"""{IMAGE}
        y = <<self.conv$(y) || self.norm$(self.conv$(y)).relu() || self.conv$(y) + y || self.conv$(y).softmax(1)
            || self.slopes$(self.conv$(y)) || self.conv$(F.pad(y, (1, 1, 2, 0)))[:, :, :-2, 2:]>>{BACK}
        """,
        "self.norm$, self.slopes$ = nn.BatchNorm2d(4), nn.PReLU(4)",
        changes=("self.conv$.weight.mul_(2)", "self.conv$.to(memory_format=torch.channels_last)"),
    ),
    on_images(
        "pooling that keeps the size",
        f"{CONVOLVED}\n        y = self.pool$(y){BACK}",
        "self.pool$ = <<nn.MaxPool2d(3, 1, 1) || nn.AvgPool2d(3, 1, 1<< || , count_include_pad=False>>)>>",
        changes=('patch(self.pool$, "kernel_size", (3, 3))', 'patch(self.pool$, "count_include_pad", False)'),
    ),
    on_images(
        "pooling",
        f"""{CONVOLVED}
        y = <<F.max_pool2d(y, 2<< || , ceil_mode=True>>) || F.avg_pool2d(y, (3, 2), 2, 1, True, divisor_override=5)
            || F.adaptive_avg_pool2d(y, <<1 || (3, 2) || (None, 2)>>) || F.adaptive_max_pool2d(y, 3)
            || F.max_pool1d(y.flatten(2), 3, 2, 1, 2) || F.avg_pool2d(y, y.shape[2:])
            || F.max_pool3d(y[:, None], 2, 2, 1) || F.max_pool2d(y, 1, return_indices=True)[0]>>{ADDED}
        """,
    ),
    on_images(
        "group norm",
        f"{CONVOLVED}\n        y = <<self.norm$(y) || self.norm$(y).relu() || self.norm$(y) + y>>{BACK}",
        "self.norm$ = <<nn.GroupNorm(2, 4) || nn.GroupNorm(4, 4, affine=False) || nn.InstanceNorm2d(4, affine=True)>>",
        changes=('patch(self.norm$, "eps", 0.5)', 'patch(self.norm$, "num_groups", 1)'),
    ),
    on_images(
        "reduction of an image",
        f"""{CONVOLVED}
        y = <<y.<<sum || mean || amax || logsumexp>>(<<1 || 2 || -1 || (2, 3) || (1, 3)>><< || , keepdim=True>>)
            || y.<<max || min>>(<<1 || 2 || 3>>).values || y.cumsum(<<1 || 2 || 3>>)>>{ADDED}
        """,
    ),
    Fragment(
        "along the tokens",
        """
        h = <<h.cumsum(1) || h - h.<<mean || amin>>(1)[:, None] || h - h.max(dim=0, keepdim=True)[0]
            || h + other[FIT].round().<<argmax || argmin>>(<<1 || 2>>, True) || h @ (h.mT @ h).tanh()>>
        """,
    ),
]

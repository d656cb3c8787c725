import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kexp.compiler.passes.precision import Mix
from kexp.ops.linear_bfloat16 import linear_bfloat16
from kexp.runtime import sequence


class Block(nn.Module):
    """`shown` names a value that is returned too."""

    def __init__(self, shown=""):
        super().__init__()
        self.qkv, self.out, self.up, self.down = (nn.Linear(*x) for x in ((32, 96), (32, 32), (32, 32), (32, 32)))
        self.shown = shown

    def forward(self, x, mask):
        q, k, v = (part.view(*x.shape[:2], 2, 16).transpose(1, 2) for part in self.qkv(x).split(32, -1))
        heads = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(x.shape)
        x = x + self.out(heads)
        hidden = F.gelu(self.up(x))
        result = (hidden if self.shown == "residual" else x) + self.down(hidden)
        return result, {"k": k, "heads": heads, "hidden": hidden}.get(self.shown)


def simulated(block):
    twin = copy.deepcopy(block)
    for layer in twin.children():
        layer.forward = lambda x, layer=layer: linear_bfloat16(x, layer.weight, layer.bias)
    return twin


PADDING = torch.arange(21) < torch.tensor([21, 13]).view(2, 1, 1, 1)


@pytest.mark.parametrize(
    ("shown", "mask", "attention", "narrow"),
    [
        ("", PADDING, "bfloat16", {"out", "down"}),
        ("", PADDING, "exact", {"down"}),
        ("", PADDING.float().log(), "bfloat16", {"down"}),
        ("k", PADDING, "bfloat16", {"down"}),
        ("heads", PADDING, "bfloat16", {"down"}),
        ("hidden", PADDING, "bfloat16", {"out"}),
        ("residual", PADDING, "bfloat16", {"out", "up"}),
    ],
)
@pytest.mark.full
def test_only_what_nothing_else_reads_is_kept_in_bfloat16(shown, mask, attention, narrow, accelerate):
    block, x = Block(shown), torch.randn(2, 21, 32)
    wanted = simulated(block)(x, mask)
    mix = Mix({f"{name}.weight": "bfloat16" for name, _ in block.named_children()}, attention=attention)
    with accelerate(block, (x, mask), mix=mix) as handle:
        got = block(x, mask)
        assert not handle.fallbacks and narrow_inputs(handle) == {f"{name}.weight" for name in narrow}
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-2 if "out" in narrow else 2e-3)


def narrow_inputs(handle):
    forwards = (forward for region in handle._shared.regions for forward in region.flat_forwards() if forward.calls)
    bound = (spec for forward in forwards for kind, spec in sequence.flattened(forward.bound) if kind == "product")
    return {name for spec in bound if spec["function"].endswith("bfloat16") for name in spec["names"]}

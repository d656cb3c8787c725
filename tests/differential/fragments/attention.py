"""Attention and rotary embedding in many spellings, with near misses of each."""

from tests.differential.fragments.fragment import Fragment

PROJECTIONS = "self.q$, self.k$, self.v$ = nn.Linear(16, 16), nn.Linear(16, {0}), nn.Linear(16, {0})"
OUT = "self.out$ = nn.Linear(16, 16)"
HEADS = """
b, t, _ = h.shape
q, k, v = (f(h).view(b, t, 2, 8).<<transpose(1, 2) || permute(0, 2, 1, 3)>> for f in (self.q$, self.k$, self.v$))
"""
GROUPED_HEADS = """
b, t, _ = h.shape
q = self.q$(h).view(b, t, 4, 4).transpose(1, 2)
k, v = (f(h).view(b, t, 2, 4).transpose(1, 2) for f in (self.k$, self.v$))
"""
JOIN = """
h = self.out$(y.transpose(1, 2).<<reshape(b, t, 16) || contiguous().view(b, t, -1) || flatten(2)>>)
"""
SCORES = "scores = <<q @ k.transpose(-1, -2) || torch.matmul(q, k.mT) || q @ k.permute(0, 1, 3, 2)>>\n"
SDPA = "y = F.scaled_dot_product_attention(q, k, v<< || , is_causal=True || , scale=0.25>>)\n"
KEEP = """
keep = torch.ones(t, t, dtype=torch.bool).tril(<<0 || 0 || 0 || 1>>)
if mask is not None:
    keep = <<mask[FIT][:, None, None, :] || mask[FIT][:, None, None, :] || keep & mask[FIT][:, None, None, :]
        || mask[FIT][:, None, :, None]>>
"""
TABLES = """
angles = torch.arange(t)[:, None] * torch.linspace(0.1, 1.0, 4).repeat(2)
cos, sin = (table.to(h.dtype)<< || [None, None] || .expand(b, 1, t, 8)>> for table in (angles.cos(), angles.sin()))
"""
ROTATE = "def rotate$(x, cos, sin):\n    return x * cos + torch.cat({}, -1) * sin"
HALVES = "(-x[..., 4:], x[..., :4])"
ROTATED = TABLES + "q, k = helpers.rotate$(q, cos, sin), helpers.rotate$(k, cos, sin)\n"


def attention(name, core, heads=HEADS, **fields):
    width = 8 if heads is GROUPED_HEADS else 16
    return Fragment(name, heads + core + JOIN, f"{PROJECTIONS.format(width)}\n{OUT}", **fields)


ATTENTION = [
    attention("fused attention", SDPA),
    attention(
        "fused attention with a mask",
        KEEP + "y = F.scaled_dot_product_attention(q, k, v, <<keep || keep.to(h.dtype).log() || keep.to(h.dtype)>>)",
    ),
    attention(
        "spelled attention",
        SCORES + "y = <<torch.softmax(scores * 0.25, -1) || F.softmax(scores / 4, dim=3) || scores.softmax(-1)"
        " || (scores * -0.25).softmax(dim=-1)>> @ v",
    ),
    attention(
        "softmax over another axis",
        SCORES + "y = <<scores.softmax(<<-2 || dim=2 || 1 || 0>>) || F.softmax(scores, dim=-2)"
        " || torch.softmax(scores * 0.25, -2)>> @ v",
    ),
    attention(
        "spelled attention with a mask",
        KEEP
        + SCORES
        + """
scores = <<(scores * 0.25).masked_fill(~keep, <<float("-inf") || float("-inf") || torch.finfo(h.dtype).min || 0.0>>)
    || scores.masked_fill(~keep, float("-inf")) * 0.25 || scores * 0.25 + keep.to(h.dtype).log()
    || (scores + keep.to(h.dtype)) * 0.25 || torch.where(keep, scores, float("-inf"))>>
y = scores.softmax(-1) @ v
""",
        weight=2,
        own_kernels=True,
    ),
    attention(
        "nearly attention",
        SCORES
        + """
y = <<scores.softmax(-1).mT @ v || scores.mT.softmax(-1) @ v || scores.log_softmax(-1) @ v
    || torch.add(scores, scores.flip(-1), alpha=0.5).softmax(-1) @ v || (scores.tanh() * 4).softmax(-1) @ v
    || torch.div(scores, 4, rounding_mode=None).softmax(-1, torch.float64).to(v.dtype) @ v
    || F.dropout(scores.softmax(-1), 0.5, self.training) @ v || (scores / k.shape[2] ** 0.5).softmax(-1) @ v
    || scores.softmax(-1) @ v[:, :1] || (q @ k[:1].mT).softmax(-1) @ v>>
""",
        weight=1.5,
        own_kernels=True,
    ),
    attention(
        "grouped heads",
        """
k, v = (<<x[:, :, None].expand(b, 2, 2, t, 4).reshape(b, 4, t, 4) || x.repeat_interleave(2, 1) || x.repeat(1, 2, 1, 1)
    || x[:, None].expand(b, 2, 2, t, 4).reshape(b, 4, t, 4)
    || x[:, :, :, None].expand(b, 2, t, 2, 4).reshape(b, 4, t, 4)>> for x in (k, v))
"""
        + SDPA,
        GROUPED_HEADS,
    ),
    attention("enable_gqa", "y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)", GROUPED_HEADS, weight=0.5),
    attention(
        "rotary embedding",
        ROTATED + SDPA,
        helpers=ROTATE.format(HALVES),
        changes=('patch(helpers, "rotate$", altered(helpers.rotate$))',),
    ),
    attention(
        "nearly rotary embedding",
        ROTATED + SDPA,
        helpers=ROTATE.format(
            "<<(x[..., 4:], -x[..., :4]) || (-x[..., :4], x[..., 4:]) || (-x[..., 2:], x[..., :2])"
            " || (-x[..., 1::2], x[..., ::2]) || (-x.flip(2)[..., 4:], x[..., :4])>>"
        ),
        own_kernels=True,
    ),
    attention(
        "key and value cache",
        """
if cache is not None:
    if $ in cache.past:
        k, v = (torch.cat(pair, 2) for pair in zip(cache.past[$], (k, v)))
    cache.past[$] = k, v
    cache.seen += t
"""
        + SDPA,
        weight=1.5,
    ),
    attention(
        "keys of another length",
        "k, v = (x[:, :, <<1: || :2 || ::2 || : t // 2>>] for x in (k, v))\n" + SDPA,
    ),
    Fragment(
        "rotary result, viewed by its caller",
        """
        b, t, _ = h.shape
        h = self.rotary$(self.proj$(h).view(b, t, 2, 8).transpose(1, 2)).transpose(1, 2).<<view || reshape>>(b, t, 16)
        """,
        "self.proj$, self.rotary$ = nn.Linear(16, 16), Rotary$()",
        top=f"""
        class Rotary$(nn.Module):
            def __init__(self):
                super().__init__()
                self.cos, self.sin = nn.Parameter(torch.empty(40, 8)), nn.Parameter(torch.empty(40, 8))

            def forward(self, x):
                return x * self.cos[: x.shape[2]] + torch.cat({HALVES}, -1) * self.sin[: x.shape[2]]
        """,
    ),
    Fragment(
        "torch's attention module",
        "h = self.attention$(h, h, h, key_padding_mask=None if mask is None else ~mask[FIT], need_weights=False)[0]",
        "self.attention$ = nn.MultiheadAttention(16, 2, batch_first=True)",
        weight=0.3,
        own_kernels=True,
    ),
]

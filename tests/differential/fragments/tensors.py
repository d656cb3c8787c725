"""Views, derived sizes, in-place edits, branches, and the ways in which a forward may end."""

from tests.differential.fragments.attention import HALVES, HEADS, OUT, PROJECTIONS, TABLES
from tests.differential.fragments.fragment import Fragment

LINEAR = "self.proj$ = nn.Linear(16, 16)"
EDIT = "<<clamp_(-0.5, 0.5) || mul_(2) || zero_() || add_(1)>>"


def around_linear(name, body, **fields):
    return Fragment(name, body, LINEAR, **fields)


def branch(name, condition, **fields):
    return around_linear(name, f"h = self.proj$(h)\nif {condition}:\n    h = h.flip(-1)", **fields)


VIEWS = [
    around_linear(
        "views",
        """
        b, t, _ = h.shape
        h = <<self.proj$(h.transpose(0, 1)).transpose(0, 1) || self.proj$(h.reshape(-1, 16)).view(b, t, 16)
            || self.proj$(h).view(b, t, 4, 4).transpose(2, 3).reshape(b, t, 16) || self.proj$(h[:, :1].expand(b, t, 16))
            || self.proj$(h).mT.contiguous().mT || self.proj$(h.unsqueeze(0)).squeeze(0)
            || self.proj$(h.flatten(0, 1)).unflatten(0, (b, t)) || self.proj$(h).transpose(0, 1).reshape(b, t, 16)
            || self.proj$(h.squeeze()).reshape(b, t, 16) || self.proj$(h)[:1].expand_as(h)>>
        """,
        weight=3,
    ),
    around_linear(
        "view that some layouts refuse",
        "h = self.proj$(<<h || self.proj$(h).transpose(0, 1) || self.proj$(h)[:, :1].expand(h.shape)>>.view(-1, 16))"
        ".view(h.shape)",
        weight=0.5,
    ),
    around_linear(
        "derived size",
        """
        b, t, _ = h.shape
        h = <<self.proj$(h[:, 1:]).view(b, t - 1, 16) || self.proj$(h[1:]).view(b - 1, t, 16) || self.proj$(h[:, :-2])
            || self.proj$(h[:, : t // 2]).reshape(b, t // 2, 16) || self.proj$(h.narrow(1, 1, t - 1))
            || self.proj$(h[:, 1:] - h[:, :-1]).view(b, t - 1, 16) || self.proj$(h[:, -1:]) || self.proj$(h[:, ::2])>>
        """,
        weight=3,
        resizes=True,
    ),
    around_linear(
        "size from a tensor",
        """
        n = <<count.item() || int(count) || count.item() - 1>>
        h = self.proj$(h[:, :n])<< || .view(h.shape[0], n, 16)>>
        """,
        resizes=True,
    ),
    Fragment(
        "arithmetic on sizes",
        "b, t, _ = h.shape\nh = BARRIER * (<<t || t % 3 || max(b, t) || (t - 4) // 2 || t / 2 || 2**-b || abs(b - t)"
        " || (1, 2, 3)[t % 3] || len(h) || h.numel() // 64 || float(t > 3) || int(t**0.5)>> + 0.5)",
    ),
    around_linear(
        "loop over a size",
        "h = torch.stack([self.proj$(row) for row in <<h || h.unbind(0)>>])",
        weight=0.3,
    ),
]

EDITS = [
    around_linear(
        "edit in place",
        "h = self.proj$(h).flip(1)\n"
        "<<h.mul_(2) || h[..., :4] = 0 || h[:, :1] += 1 || h.clamp_(-0.5, 0.5) || h.tril_()>>",
    ),
    around_linear(
        "edit under another name",
        f"""
        h = self.proj$(h).flip(1)
        y = <<h || h.contiguous() || h.to(h.dtype) || h.detach() || h.data || F.dropout(h, 0.5, False) || h.clone()
            || h.reshape(h.shape) || h[..., :4] || h.transpose(0, 1).contiguous() || h.mT.reshape(h.shape)>>
        <<y.{EDIT} || h.{EDIT}>>
        h = <<h || h || h + y[..., :1].mean()>>
        """,
        weight=0.5,
    ),
    Fragment(
        "edit through a view in a submodule",
        "h = self.editor$(h).clone()",
        "self.editor$ = Editor$()",
        top=f"""
        class Editor$(nn.Module):
            def __init__(self):
                super().__init__()
                self.proj = nn.Linear(16, 16)

            <<@torch.inference_mode() || @torch.inference_mode() || @torch.no_grad()>>
            def forward(self, x):
                h = self.proj(x)
                h<<[..., :4] || .view(-1) || .mT[:, 0] || .detach()>>.{EDIT}
                return h
        """,
        weight=0.4,
    ),
    Fragment(
        "edit of a submodule's second result",
        "h, view = self.viewer$(h)\nview.mul_(2)",
        "self.viewer$ = Viewer$()",
        top="""
        class Viewer$(nn.Module):
            def __init__(self):
                super().__init__()
                self.proj = nn.Linear(16, 16)

            def forward(self, x):
                h = self.proj(x)
                return h, h<<[:, 0] || [..., :4] || .transpose(0, 1) || .transpose(0, 1).flatten(0, 1) || [:, -1:]>>
        """,
        weight=0.3,
    ),
    Fragment("edit of an argument", f"other<< || [..., :4] || .detach()>>.{EDIT}", weight=0.15),
    around_linear("edit of what may be an argument", "h = self.proj$(h.contiguous().mul_(2))", weight=0.15),
    around_linear("edit of a weight", "self.proj$.bias.data.mul_(0.5)\nh = self.proj$(h)", weight=0.1),
    around_linear(
        "argument object",
        """
        h = self.proj$(h)
        if cache is not None:
            <<cache.states.append(h) || cache.last = h[:, -1:] || cache.seen += 1 || cache.past["h"] = h.detach()
                || h = h.flip(-1) if cache.seen % 2 else h || cache.states[:] = cache.states[-1:] + [h]
                || h = h if getattr(cache, "last", None) is None else h.flip(-1) || cache.past.pop("h", None)>>
        """,
        weight=2,
    ),
]

BRANCHES = [
    branch(
        "branch on a size",
        "<<h.shape[1] > 4 || h.size(0) == 1 || h.shape[1] % 2 || h.shape[0] == h.shape[1] || h.numel() < 100"
        " || h.shape[1] in (1, 3) || h.shape[:2] == (2, 5) || not h.shape[1] - 1>>",
    ),
    branch("branch on a mask", "mask is not None and <<not mask.all() || mask[:, -1].all() || mask.sum() % 2>>"),
    branch(
        "branch on an Enum",
        '<<pool is helpers.Pool.MAX || pool == helpers.Pool.MEAN || pool.value == "max" || pool.name == "MAX"'
        " || pool in (helpers.Pool.MAX,)>>",
        weight=1.5,
    ),
    branch("branch on a number", "<<gain > 1 || gain == 1 || isinstance(gain, int) || gain is True || not gain>>"),
    Fragment("number as an argument", "h = BARRIER * gain", weight=0.5),
    Fragment(
        "branch on identity",
        "if <<h is other || other.contiguous() is other || other.float() is other || other is not mask>>:\n"
        "    h = h.flip(-1)",
    ),
    branch("branch on a layout", "<<other || other.transpose(0, 1) || h[:, :1] || h.transpose(0, 1)>>.is_contiguous()"),
    branch("branch on a stride", "<<other.stride(-1) == 1 || other.storage_offset()>>", weight=0.15),
    branch(
        "branch on a mode",
        "<<torch.is_grad_enabled() || torch.is_inference_mode_enabled() || h.requires_grad || other.requires_grad"
        " || self.proj$.weight.requires_grad || other.is_inference() || self.training || h.dtype == torch.float32"
        " || torch.get_num_threads() > 1 || isinstance(self.proj$.weight, nn.Parameter)>>",
    ),
    branch("branch on an activation", "h.isnan().any()", weight=0.1),
    around_linear(
        "caught exception",
        """
        try:
            h = <<h.view(-1, 2, 16).flip(1).view(h.shape) || h + h[:, 4:5].select(1, 0)[:, None]
                || h.view(-1).view(h.shape)
                || h * (4 // (h.shape[0] - 1)) || h * (1, 2)[h.shape[0] - 1] || h + torch.ones(5, 1)[: h.shape[1] + 1]>>
        except (RuntimeError, IndexError, ZeroDivisionError):
            h = h.flip(-1)
        h = self.proj$(h.clone())
        """,
        weight=0.7,
    ),
    Fragment("assertion", '<<assert h.shape[1] != 3 || if h.shape[0] > 2: raise ValueError("batch")>>', weight=0.3),
]


def ending(name, result, weight=1):
    return Fragment(name, f"h = self.last$(h)\nreturn {result}", "self.last$ = nn.Linear(16, 16)", weight=weight)


ENDINGS = [
    Fragment("one result", "return h", weight=8),
    ending(
        "a view",
        "h<<[:, 0] || [:, -1:] || .transpose(0, 1) || [..., :4] || .mT || .flatten(1) || [:, :1].expand(-1, 3, -1)>>",
    ),
    ending(
        "aliased results",
        "h, h<< || [:, 0] || [:, -1] || [..., :4] || .transpose(0, 1) || .detach() || .view(h.shape) || .contiguous()"
        " || .transpose(0, 1).contiguous() || .transpose(0, 1).flatten(0, 1) || [:, :1].reshape(-1) || .clone()>>",
        weight=4,
    ),
    ending(
        "an argument as a result",
        "h, other<< || [:, :1] || .detach() || .contiguous() || .float() || .reshape(-1, 16) || .mT || * 1"
        " || .view(other.shape) || .to(copy=True)>>",
        weight=2,
    ),
    ending(
        "a weight as a result",
        "h, self.last$.weight<< || .detach() || .data || .t() || [0] || .clone() || .view(16, 16) || .float()>>",
        weight=2,
    ),
    ending(
        "a structure",
        '<<{"h": h, "shape": h.shape, "rows": [h[:1], None, h.shape[1]]} || helpers.Output(h, h.mean(1))'
        " || helpers.Pair(h, torch.zeros(3)) || list(h.split(8, -1)) || h.max(-1).values || (h, h.shape[1] / 2)>>",
        weight=2,
    ),
    Fragment(
        "heads as results",
        HEADS + "return <<(q, k, v) || F.scaled_dot_product_attention(q, k, v) || (q @ k.mT).softmax(-1) @ v"
        " || (F.scaled_dot_product_attention(q, k, v), k)>>",
        f"{PROJECTIONS.format(16)}\n{OUT}",
        weight=2,
    ),
    Fragment(
        "rotary result",
        "b, t, _ = h.shape\nx = self.last$(h).view(b, t, 2, 8).transpose(1, 2)"
        + TABLES
        + f"return x * cos + torch.cat({HALVES}, -1) * sin",
        "self.last$ = nn.Linear(16, 16)",
    ),
    Fragment(
        "elementwise result of an argument",
        "return h, <<F.gelu(other) || F.gelu(other.transpose(0, 1)) || other + self.last$(other)>>",
        "self.last$ = nn.Linear(16, 16)",
        own_kernels=True,
    ),
]

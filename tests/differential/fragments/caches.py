"""Caches whose tensors a forward edits in place or appends to, and what their owner may do to them between calls."""

from tests.differential.fragments.attention import SDPA, attention
from tests.differential.fragments.tensors import around_linear

SUMS = (
    "cache.sums = <<cache.peaks || cache.peaks[:] || torch.from_numpy(cache.peaks.numpy())>>",
    "cache.peaks, cache.sums = tensor(2, (1, 8, 16))[0].<<split(4) || unfold(0, 4, 1)[:2].mT>>",
    "cache.sums = <<cache.peaks.mT.contiguous().mT || cache.sums[:1].expand(4, 16) || self.proj$.weight.detach()[:4]"
    " || tensor(1, (1, 4, 16), 'stepped')[0] || torch.inference_mode()(cache.sums.clone)()"
    " || cache.sums.clone().requires_grad_()>>",
)

KEYS = "cache.appended[$].keys"
APPENDED = (
    f"cache.appended_before = {KEYS}<< || [:, :, 1:] || .detach() || .data || .mT>>",
    f"cache.appended_before = torch.from_<<numpy({KEYS}.numpy()) || dlpack({KEYS})>>",
    "cache.appended_before = <<copy.copy || copy.copy || copy.deepcopy>>(cache.appended[$])",
    "cache.appended_before, cache.appended[$] = cache.appended[$], copy.copy(cache.appended[$])",
    "cache = <<copy.deepcopy(cache) || pickle.loads(cloudpickle.dumps(cache))>>",
    f"with torch.inference_mode(): {KEYS}.mul_(2)",
    "layer = cache.appended[$]; layer.keys, layer.values = (x<<[:, :, :-1] || [:, :, 1:] || .flip(0) || .mT.clone().mT"
    " || [:1].expand_as(x)>> for x in (layer.keys, layer.values))",
    f"cache.appended[$].values = {KEYS}",
)

CACHES = [
    attention(
        "growing cache",
        """
if cache is not None:
    if $ in cache.appended:
        layer = cache.appended[$]
        <<pass || pass || pass || <<pass || layer.old = layer.keys>>>>
        layer.keys = torch.cat([layer.keys, k], <<2 || -2>>)
        layer.values = torch.cat((layer.values, v), dim=2)
    else:
        layer = cache.appended[$] = helpers.Layer()
        layer.keys, layer.values = k.contiguous(), v.contiguous()
    k, v = layer.keys, layer.values
"""
        + SDPA,
        changes=APPENDED,
        weight=6,
    ),
    attention(
        "static cache",
        """
if cache is not None:
    if $ not in cache.past:
        cache.past[$] = k.new_zeros(b, 2, 40, 8), v.new_zeros(b, 2, 40, 8), torch.zeros((), dtype=torch.long)
    keys, values, length = cache.past[$]
    places = torch.arange(t) + length
    <<length.add_(t) || length += t || length.copy_(places[-1] + 1)>>
    <<keys.index_copy_(2, places, k) || keys[:, :, places] = k || keys[:, :, :t] = k>>
    <<values.index_copy_(2, places, v) || values[:, :, places] = v || values.mul_(0.5).index_copy_(2, places, v)>>
    k, v = keys, values
"""
        + SDPA,
        changes=(
            "cache.past[$] = <<cache.past[$][0], cache.past[$][0] || cache.past[$][0][:], cache.past[$][0]"
            " || cache.past[$][0].mT.contiguous().mT, cache.past[$][1]>>, cache.past[$][2]",
            "cache.past[$][2].fill_(<<0 || 39 || -1>>)",
        ),
        weight=2,
    ),
    around_linear(
        "edit of what an argument holds",
        """
        h = self.proj$(h)
        if cache is not None:
            sums = cache.sums<< || || || .to(h.dtype) || .<<float || cpu || contiguous>>()>>
            old, row = <<sums * 2 || sums.clone() || cache.peaks || cache.peaks + 1 || sums<< || [:]>>>>, h[0, 0]
            <<sums.add_(row) || sums[1] = row || sums[1] = row || sums.index_copy_(0, torch.tensor([2]), row[None])
                || sums[sums > 0] = 0.5 || sums.copy_(cache.peaks)
                || <<sums *= 0.5 || sums[0] += row || sums.unsqueeze_(0).squeeze_(0)>>>>
            <<pass || pass || sums[2] = row || cache.peaks[1] = row || cache.peaks.sub_(sums) || cache.last = sums
                || cache.last = sums[1]<< || .clone()>> || cache.sums = sums + 1>>
            h = h.flip(-1) + (old + <<cache.sums || cache.peaks>>).sum(0)
        """,
        changes=SUMS,
        weight=3,
    ),
    around_linear(
        "guard after an edit",
        """
        if cache is not None:
            cache.peaks[1] = h[0, 0]
            cache.steps.index_copy_(0, torch.tensor([0]), cache.steps[1:] + 1)
            cache.steps[1] = h.shape[1]
            if <<cache.steps.sum() % 2 || cache.steps[0] < 7>>:
                h = h.flip(-1)
        h = self.proj$(h)
        """,
        changes=SUMS,
    ),
    around_linear(
        "guard after a row is written",
        """
        h = self.proj$(h)
        if cache is not None:
            cache.sums[<<1 || torch.tensor([1, 1]) || h.shape[1] // 4>>] = h[0, 0] + cache.peaks[1]
            if (cache.steps + h.shape[1]).sum() % 4:
                h = h.flip(-1)
            assert h.shape[0] != 3
        """,
        changes=SUMS,
        weight=1.5,
    ),
]

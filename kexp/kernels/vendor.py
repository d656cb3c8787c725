"""Vendor kernels that ship with torch but that eager does not pick, as candidates of the `torch` family."""

import inspect

import torch

from kexp import ops
from kexp.records import Workload

ONEDNN = """\
import torch

from kexp.runtime.abi import PackedWeights

ROWS = {rows}  # oneDNN picks its layout for this many, and serves any number

_weights = PackedWeights(lambda weight: torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), ROWS))
_linear = torch.ops.mkldnn._linear_pointwise


def _fits(x, weight):
    return weight.dim() == 2 and x.dim() > 1 and x.shape[-1] == weight.shape[1] and x.numel() and weight.numel()


"""
ONEDNN_KERNELS = {
    "linear": """\
def kernel(x, weight, bias):
    if not _fits(x, weight) or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    if (packed := _weights.get(weight)) is None:
        return torch.nn.functional.linear(x, weight, bias)
    return _linear.default(x, packed, None if bias is None else bias.contiguous(), "none", [], "")
""",
    "gated_mlp": """\
def kernel(x, w_gate, w_up, w_down):
    if not _fits(x, w_gate) or w_up.shape != w_gate.shape or w_down.shape[1:] != w_up.shape[:1]:
        return NotImplemented
    gate, up, down = _weights.get(w_gate), _weights.get(w_up), _weights.get(w_down)
    if gate is None or up is None or down is None:
        return NotImplemented
    hidden = _linear.binary(x, _linear.default(x, gate, None, "swish", [], ""), up, None, "mul")
    return _linear.default(hidden, down, None, "none", [], "")
""",
}
MKL = """\
import torch

from kexp.runtime.abi import PackedWeights

ROWS = {rows}  # MKL packs for exactly this many; with any other number torch reads the weight itself

_weights = PackedWeights(lambda weight: torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), ROWS))
_linear = torch.ops.mkl._mkl_linear.default


def kernel(x, weight, bias):
    if weight.dim() != 2 or x.dim() < 2 or x.shape[-1] != weight.shape[1] or not (x.numel() and weight.numel()):
        return NotImplemented
    if bias is not None and bias.shape != weight.shape[:1]:
        return NotImplemented
    if (packed := _weights.get(weight)) is None:
        return torch.nn.functional.linear(x, weight, bias)
    return _linear(x, packed, weight, None if bias is None else bias.contiguous(), ROWS)
"""
ONEDNN_CONV = """\
import functools

import torch

from kexp.runtime.abi import PackedWeights

_convolution = torch.ops.mkldnn._convolution_pointwise.default


@functools.lru_cache(maxsize=1024)
def _weights(*geometry):
    return PackedWeights(lambda weight: torch.ops.mkldnn._reorder_convolution_weight(weight.contiguous(), *geometry))


def kernel(x, weight, bias, stride, padding, dilation, groups, channels_last):
    if x.dim() not in (4, 5) or len(padding) != len(stride) or not x.numel():
        return NotImplemented
    geometry = tuple(padding), tuple(stride), tuple(dilation), groups
    if (packed := _weights(*geometry).get(weight)) is None:
        return NotImplemented
    x, bias = x if channels_last else x.movedim(1, -1), None if bias is None else bias.contiguous()
    out = _convolution(x.contiguous().movedim(-1, 1), packed, bias, *geometry, "none", [], "")
    return out.movedim(1, -1) if channels_last else out.contiguous()
"""
# cuDNN's tensor-core kernels and oneDNN's fastest ones read channels last, which eager does not choose by itself.
TURNED_CONV = """\
import torch
import torch.nn.functional as F


{baseline}

def kernel(x, weight, *rest):
    *rest, channels_last = rest
    weight = weight.movedim(1, -1).contiguous().movedim(-1, 1)
    out = {name}((x if channels_last else x.movedim(1, -1)).contiguous(), weight, *rest, True)
    return out if channels_last else out.movedim(-1, 1).contiguous()
"""
SDPA = """\
import functools
import math
import threading

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

# The choice holds for the whole process while it lasts, so MATH stays allowed: it serves every other caller.
BACKENDS = list(dict.fromkeys([SDPBackend.{backend}, SDPBackend.MATH]))

_choosing = threading.Lock()


@functools.cache
def _rank_backends(device):
    # torch ranks them when it first chooses one. Inside `sdpa_kernel`, that ranking would be lost to later callers.
    x = torch.empty(1, 1, 1, 8, device=device)
    torch._fused_sdp_choice(x, x, x)


def _faults(x):
    # CUDA's fused back ends take it for granted that there are rows, and that each starts on 16 bytes.
    return not x.numel() or math.gcd(x.data_ptr(), math.gcd(*x.stride()[:-1]) * x.itemsize) % 16


def kernel(q, k, v, mask, is_causal, scale):
    if q.is_cuda and (_faults(q) or _faults(k) or _faults(v) or (mask is not None and mask.data_ptr() % 16)):
        return NotImplemented
    _rank_backends(q.device)
    grouped = q.shape[-3] != k.shape[-3]
    with _choosing, sdpa_kernel(BACKENDS, set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped)
"""
# On a CPU, eager itself is the flash back end.
SDPA_BACKENDS = {"cpu": ("MATH",), "cuda": ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "MATH")}


def sources(workload: Workload, device: str) -> dict[str, str]:
    """By the name of each kernel that this op has on this kind of device."""
    name = workload.op.name
    if name == "attention":
        return {f"sdpa_{each.lower()}": SDPA.format(backend=each) for each in SDPA_BACKENDS.get(device, ())}
    if name in ("conv", "conv_transpose"):
        baseline = inspect.getsource(ops.load(workload.op).baseline)
        is_packed = name == "conv" and device == "cpu" and _has_onednn(workload.dtype)
        turned = {"channels_last": TURNED_CONV.format(baseline=baseline, name=name)}
        return ({"onednn_packed": ONEDNN_CONV} if is_packed else {}) | turned
    if device != "cpu" or name not in ONEDNN_KERNELS or not _has_onednn(workload.dtype):
        return {}
    found = {"onednn_packed": ONEDNN.format(rows=workload.shape[0]) + ONEDNN_KERNELS[name]}
    if name == "linear" and workload.dtype == "float32" and torch.backends.mkl.is_available():
        found["mkl_packed"] = MKL.format(rows=workload.shape[0])
    return found


def _has_onednn(dtype: str) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    checks = {"bfloat16": "_is_mkldnn_bf16_supported", "float16": "_is_mkldnn_fp16_supported"}
    return dtype not in checks or getattr(torch.ops.mkldnn, checks[dtype])()

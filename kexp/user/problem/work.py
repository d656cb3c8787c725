"""What one run of a problem's model does: its FLOPs and traffic, its layers, and its longest sum."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kexp.ops.geometry import WINOGRAD_SHARE
from kexp.runtime.modes import all_keywords
from kexp.user.problem.reading import PRODUCTS

INDEXED_WRITES = re.compile(r"__setitem__|copy_|put_|(index|scatter|masked_scatter)\w*_")
SUMS_NOTHING = re.compile(r"max_pool\dd\w*|\w+_pad\w*|cat|copy_|_to_copy|_unsafe_view|empty_like|hard\w+|_prelu_kernel")
LAYERS = ("linear", "conv1d", "conv2d", "conv3d")


class Work(TorchFunctionMode):
    """Counts the elements that eager's ops move, and their FLOPs: one per element, except GEMMs and convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.moved = self.largest = 0
        self.indexed: set[int] = set()  # the storages that are written by index or by slice
        self.layers = Counter[int]()  # by the address of their weight, the calls of linear layers and convolutions

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **all_keywords(func, kwargs)), getattr(func, "__name__", "")
        read = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if INDEXED_WRITES.fullmatch(name):
            self.indexed.add(read[0].untyped_storage().data_ptr())
        if name in LAYERS and len(read) > 1:
            self.layers[read[1].data_ptr()] += 1
        if isinstance(result, torch.Tensor) and read and not result._is_view():
            self.moved += result.numel() + sum(tensor.numel() for tensor in read)
            self.largest = max(self.largest, result.numel())
            if name in PRODUCTS:
                self.flops += 2 * result.numel() * read[0].shape[-1]
            elif re.fullmatch(r"conv(_transpose)?\dd", name) and len(read) > 1:
                flops = 2 * (read[0] if "transpose" in name else result).numel() * read[1][0].numel()
                is_unstrided = result.shape[-1] >= read[0].shape[-1] - 2 and name in ("conv2d", "conv3d")
                self.flops += round(flops * WINOGRAD_SHARE) if is_unstrided and read[1].shape[-2:] == (3, 3) else flops
            else:
                self.flops += max(result.numel(), read[0].numel())
        return result


class Sums(TorchDispatchMode):
    """Bounds the number of terms in a model's longest sum.

    That is a convolution's fan-in. For any other op it is an axis, or the elements read for each of its smallest
    output, which for a norm is the mean. Beside a convolution, ops that sum nothing do not count: an image's axes are
    far longer than a fan-in.
    """

    _fan_in = _summed = _axis = 0

    @property
    def longest(self) -> int:
        return max(1, self._summed, self._fan_in or self._axis)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        read, written = ([x for x in tree_leaves(tree) if torch.is_tensor(x) and x.numel()] for tree in (args, result))
        if func is torch.ops.aten.convolution.default:
            weight, is_transposed, groups = args[1], args[6], args[8]
            channels = weight.shape[0] // groups if is_transposed else weight.shape[1]
            self._fan_in = max(self._fan_in, channels * math.prod(weight.shape[2:]))
        elif read and written and not func.is_view:
            shrinks = max(x.numel() for x in read) // min(x.numel() for x in written)
            terms, name = max([shrinks, *(size for x in read for size in x.shape)]), func.overloadpacket.__name__
            is_scaling = name == "native_batch_norm" and not args[5]
            if torch.Tag.pointwise in func.tags or is_scaling or SUMS_NOTHING.fullmatch(name):
                self._axis = max(self._axis, terms)
            else:
                self._summed = max(self._summed, terms)
        return result

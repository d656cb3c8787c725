"""layernorm: (x - mean(x)) / sqrt(var(x) + eps) * weight + bias

Tuned for float32 at 64x64. All arithmetic is float32.
`kernel` returns NotImplemented for a call that it does not cover.
"""

import functools
import math

import torch
import triton
import triton.language as tl


@triton.jit
def row_sum(x):
    return tl.sum(x, 1, keep_dims=True)


@triton.jit(do_not_specialize=["rows"])
def layernorm_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, eps, rows, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):
    """A program holds 16 rows of up to 64 columns in the registers of 4 warps. Wider rows are declined."""
    program = tl.program_id(0)
    row = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    start, live = row * width, row < rows
    column = tl.arange(0, BLOCK)[None, :]
    within = column < width
    offset, inside = start + column, live & within
    x = tl.load(x_ptr + offset, inside, 0)
    weight = tl.load(weight_ptr + column, within, 0)
    bias = tl.load(bias_ptr + column, within, 0)
    sum1 = row_sum(tl.where(inside, x, 0.0))
    t1 = tl.div_rn(sum1, tl.cast(width, tl.float32))
    t2 = x - t1
    sum2 = row_sum(tl.where(inside, t2 * t2, 0.0))
    eps = tl.cast(eps, tl.float32)
    t3 = tl.div_rn(sum2, tl.cast(width, tl.float32)) + eps
    t4 = tl.div_rn(1.0, tl.sqrt_rn(t3))
    tl.store(out_ptr + offset, ((t2 * t4) * weight) + bias, inside)


@functools.lru_cache(maxsize=1024)
def stage0(rows, width):
    options = {"num_warps": 4, "enable_reflect_ftz": False}
    programs = triton.cdiv(rows, 16)
    sizes = (rows, width, 16, 64)
    return Launch(layernorm_kernel, programs, *sizes, **options)


class Launch:
    """A kernel with its grid and its integer arguments fixed.

    Triton's dispatch inspects every argument of every call, which takes longer than a small kernel runs. Here only the
    pointers' alignment can change which compiled code is right, so aligned calls after the first go straight to it.
    """

    def __init__(self, jitted, programs, *integers, **options):
        self.jitted, self.programs, self.integers, self.options = jitted, programs, integers, options
        self.direct = None

    def __call__(self, tensors, *numbers):
        pointers = [tensor.data_ptr() for tensor in tensors]
        cards = {tensor.get_device() for tensor in tensors}
        usual = math.gcd(16, *pointers) == 16 and len(cards) == 1
        if usual and self.direct:
            run, function, metadata, stream_of, card = self.direct
            if card in cards and card == torch.cuda.current_device():
                arguments = (*pointers, *map(float, numbers), *self.integers)
                run(self.programs, 1, 1, stream_of(card), function, metadata, None, None, None, *arguments)
                return
        if len(cards) > 1:
            raise RuntimeError("Expected all tensors to be on the same device")
        if self.programs == 0:
            return
        with torch.cuda.device_of(tensors[0]):
            compiled = self.jitted[(self.programs,)](*tensors, *map(float, numbers), *self.integers, **self.options)
        if usual and compiled is not None:  # the interpreter compiles nothing
            stream_of = triton.runtime.driver.active.get_current_stream
            self.direct = compiled.run, compiled.function, compiled.packed_metadata, stream_of, cards.pop()


def kernel(x, weight, bias, eps):
    try:
        shape = x.shape
        if (
            not shape
            or not shape[-1]
            or type(eps) not in (float, int)
            or x.dtype is not torch.float32
            or weight.dtype is not torch.float32
            or bias.dtype is not torch.float32
            or weight.shape != (shape[-1],)
            or bias.shape != (shape[-1],)
        ):
            return NotImplemented
    except AttributeError:  # something else in a tensor's place
        return NotImplemented
    x = x.contiguous()
    weight = weight.contiguous()
    bias = bias.contiguous()
    size = x.numel()
    out = torch.empty_like(x)
    if not size:
        return out
    if shape[-1] > 64:
        return NotImplemented
    stage0(size // shape[-1], shape[-1])((x, weight, bias, out), eps)
    return out

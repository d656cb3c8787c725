"""Triton on the card: its real compiler and launcher run, and its interpreter computes each launch."""

import contextlib
import ctypes
import itertools
import traceback
import types

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import interpreter

import tests.interpreter  # noqa: F401
from tests.card import aten, context

NUMBERS = {"i1": np.bool_, "i32": np.int32, "i64": np.int64, "u64": np.uint64, "fp32": np.float32}
LAUNCH_FAILED = 719

_sources = {}  # by function handle
_driver = ctypes.CDLL("libcuda.so.1")


def register():
    ctypes.c_int.in_dll(_driver, "card_shared_bytes").value = context.card.shared_bytes
    for name, function in (("card_block", context.memory.card_block), ("card_launch", _launched)):
        ctypes.c_void_p.in_dll(_driver, name).value = ctypes.cast(function, ctypes.c_void_p).value
    load = triton.compiler.CompiledKernel._init_handles

    def load_and_remember(kernel):
        if kernel.module is None and context.capturing:
            context.capturing.fail("operation not permitted when stream is capturing")
        load(kernel)
        _sources[kernel.function] = kernel.src

    triton.compiler.CompiledKernel._init_handles = load_and_remember
    CudaDriver.get_empty_cache_for_benchmark = lambda driver: torch.empty(1, device=aten.CARD)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def _launched(function, x, y, z, stream, parameters):
    try:
        source, grid = _sources[function], (x, y, z)
        arguments, addresses = _decoded(source, parameters)
        context.launch(lambda: _interpret(source.fn, grid, arguments), addresses, context.TRITON_LAUNCH_NS, stream or 0)
    except Exception:
        traceback.print_exc()
        return LAUNCH_FAILED
    return 0


def _decoded(source, parameters):
    """The arguments as the launcher packed them, held to what the kernel was specialised for."""
    arguments, addresses, places = [], [], itertools.count()
    for index, (name, kind) in enumerate(source.signature.items()):
        if kind == "constexpr":
            value = source.constants[(index,)]
            arguments.append(value if source.fn.params[index].is_constexpr else interpreter._implicit_cvt(value))
            continue
        dtype = np.dtype(NUMBERS.get(kind, np.uint64))
        value = np.frombuffer(ctypes.string_at(parameters[next(places)], dtype.itemsize), dtype).copy()
        assert not source.attrs.get((index,)) or value[0] % 16 == 0, (
            f"{name} is not the multiple of 16 it was built for"
        )
        assert "bf16" not in kind, "Triton's interpreter computes bfloat16 wrongly"
        addresses += [int(value[0])] if kind.startswith("*") else []
        triton_type = tl.str_to_ty(kind, None)
        arguments.append(tl.tensor(interpreter.TensorHandle(value, triton_type), triton_type))
    return arguments, addresses


def _interpret(jitted, grid, arguments):
    with _interpreting(jitted.fn.__globals__), np.errstate(all="ignore"):
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.set_grid_idx(*program)
            jitted(*arguments)


def _call(jitted, *args, **kwargs):
    if "interpreted" not in vars(jitted):
        jitted.interpreted = interpreter.InterpretedFunction(jitted.fn).rewrite()
    return jitted.interpreted(*args, **kwargs)


@contextlib.contextmanager
def _interpreting(module):
    """Turns Triton's language over to the interpreter, and back, since the compiler needs it as it was."""
    patches = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patches.set_attr(triton.JITFunction, "__call__", _call)
    flag = module.get("INTERPRETED")  # with which kexp's kernels avoid libdevice, as the interpreter has none
    module["INTERPRETED"] = tl.constexpr(True)
    try:
        yield
    finally:
        module["INTERPRETED"] = flag
        patches.restore()

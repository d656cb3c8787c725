"""The kernel that a model's spec gets where no search has found a better one."""

import functools

from kexp.kernels import cpp, triton
from kexp.kernels.backend import candidates
from kexp.kernels.conv_spec import Conv
from kexp.kernels.family import Request
from kexp.kernels.spec import Attention, Gemm, LoweredSpec, Rope, RowKernel
from kexp.records import Candidate, DeviceSpec

CUBLAS = """

def kernel(x, weight, bias, *operands):
    return {result}
"""
NORMS = {"layer_norm", "rms_norm", "rsqrt"}  # calls that mark a norm, whose width is the model's
PRODUCT = "torch.nn.functional.linear(x, weight, bias)"


def has_defaults(device_kind: str) -> bool:
    """Where there are none, a target that gets no search stays in torch."""
    return device_kind == "cuda" or cpp.runs_on(device_kind)


def default_kernel(spec: LoweredSpec, device_kind: str) -> Candidate | None:
    """It suits any number of rows. On CUDA, cuBLAS, cuDNN and SDPA are kept until a search beats them."""
    if not has_defaults(device_kind):
        return None
    if device_kind == "cpu":
        return cpp.default_kernel(spec)
    if isinstance(spec, Attention | Conv):
        return None
    return _cublas(spec) if isinstance(spec, Gemm) else _triton(spec)


@functools.lru_cache(maxsize=1024)
def _triton(spec: Rope | RowKernel) -> Candidate:
    """A `held` kernel is the fastest but declines wider rows, and a softmax's width follows the sequence's length."""
    found = candidates(triton.BACKENDS, Request(spec.workload(cpp.USUAL_ROWS), DeviceSpec("cuda"), budget=100))
    is_a_norm = isinstance(spec, RowKernel) and bool(NORMS & set(spec.formula.names))
    return next(kernel for kernel in found if is_a_norm or kernel.params["layout"] != "held")


@functools.lru_cache(maxsize=1024)
def _cublas(spec: Gemm) -> Candidate:
    """The epilogue follows as one row kernel."""
    if spec.epilogue is None:
        return Candidate("torch", "cublas", {"kernel.py": "import torch\n" + CUBLAS.format(result=PRODUCT)})
    rows = _triton(RowKernel(spec.epilogue))
    source = rows.sources["kernel.py"].replace("\ndef kernel(", "\ndef epilogue(")
    source += CUBLAS.format(result=f"epilogue({PRODUCT}, *operands)")
    return Candidate("triton", f"cublas_then_{rows.name}", {"kernel.py": source}, params=rows.params)

"""The `cpp` family: vectorised, threaded C++ for the CPU."""

import functools
from typing import Any

from kexp.kernels.backend import Backend, candidates
from kexp.kernels.conv_spec import Conv
from kexp.kernels.cpp import attention, bmm, conv, gemm, layers, rope, rows
from kexp.kernels.family import Request, Unfit
from kexp.kernels.layer_specs import Bmm, Cumsum, GroupNorm, Pool, Reduce
from kexp.kernels.spec import Attention, Gemm, GemmChain, LoweredSpec, Rope, RowKernel, RowOp, spec_of
from kexp.records import Candidate, DeviceSpec
from kexp.runtime import native

BACKENDS: dict[type, Backend] = {
    Gemm: gemm,
    GemmChain: gemm,
    Conv: conv,
    Attention: attention,
    Rope: rope,
    RowKernel: rows,
    RowOp: rows,
    **dict.fromkeys((Pool, GroupNorm, Reduce, Cumsum), layers),
    Bmm: bmm,
}
USUAL_ROWS = 128  # the row count that a default kernel's parameters are chosen for


def propose(request: Request) -> list[Candidate]:
    if request.device.kind != "cpu":
        raise Unfit("Its kernels run on the CPU; use device=cpu.")
    if native.compiler() is None:
        raise Unfit(native.NO_COMPILER)
    return candidates(BACKENDS, request)


def runs_on(device_kind: str) -> bool:
    return device_kind == "cpu" and native.compiler() is not None


@functools.lru_cache(maxsize=1024)
def default_kernel(spec: LoweredSpec) -> Candidate:
    """It suits any number of rows and of threads."""
    return candidates(BACKENDS, Request(spec.workload(USUAL_ROWS), DeviceSpec(threads=1), budget=1))[0]


def built_for(spec: LoweredSpec, kernel: Candidate) -> bool:
    """Whether the kernel is just what this version of kexp builds for the spec, from the kernel's own `params`."""
    return kernel.family == "cpp" and _hash(spec, tuple(kernel.params.items())) == kernel.sha256


@functools.lru_cache(maxsize=1024)
def _hash(spec: LoweredSpec, params: tuple[tuple[str, Any], ...]) -> str | None:
    backend = BACKENDS[type(spec)]
    config_type = type(backend.configs(*spec_of(spec.workload(USUAL_ROWS)), DeviceSpec())[0])
    try:
        return backend.build(spec, config_type(**dict(params))).sha256
    except (TypeError, KeyError):  # the parameters of another version
        return None

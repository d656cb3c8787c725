"""Triton kernels. Rendering them needs neither a GPU nor Triton itself."""

from importlib.util import find_spec

from kexp import devices
from kexp.kernels.family import Family, Request, Unfit
from kexp.kernels.rowir import Untraceable
from kexp.kernels.triton import attention, gemm, rope
from kexp.kernels.triton.rows import candidates
from kexp.records import Candidate

# Ops with templates of their own. Every other op is traced into a row program.
TEMPLATED: dict[str, Family] = {
    "linear": gemm.propose_linear,
    "matmul": gemm.propose_matmul,
    "gated_mlp": gemm.propose_gated_mlp,
    "attention": attention.propose,
    "rope": rope.propose,
    "rope_interleaved": rope.propose,
}


def propose(request: Request) -> list[Candidate]:
    interpreted = devices.interprets_triton()
    if find_spec("triton") is None:
        raise Unfit("Triton is not installed; `pip install triton` adds it.")
    if request.device.kind != "cuda" and not (interpreted and request.device.kind == "cpu"):
        raise Unfit("it needs device=cuda. With device=cpu, TRITON_INTERPRET=1 validates its kernels without timing.")
    if interpreted and request.workload.dtype == "bfloat16":
        raise Unfit("Triton's interpreter computes bfloat16 wrongly; use float32 or float16.")
    candidates = TEMPLATED.get(request.workload.op.name, _propose_traced)(request)
    if interpreted:  # the interpreter is slow and ignores warps and stages, so one per layout is enough
        return list({c.params["layout"]: c for c in reversed(candidates)}.values())[::-1]
    return candidates


def _propose_traced(request: Request) -> list[Candidate]:
    try:
        return candidates.propose(request)
    except Unfit as unfit:
        try:
            return gemm.propose_fused(request)
        except Untraceable as error:
            raise Unfit(f"{unfit} Nor is it a linear layer followed by one: {error}.") from None

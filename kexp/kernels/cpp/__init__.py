"""The `cpp` family: vectorised, threaded C++ for the CPU."""

from kexp.kernels.cpp import attention, rope
from kexp.kernels.cpp.gemm import candidates
from kexp.kernels.cpp.rows import search_space
from kexp.kernels.family import Family, Request, Unfit
from kexp.kernels.rowir import Untraceable
from kexp.records import Candidate
from kexp.runtime import native

# Ops with templates of their own. Every other op is traced into a row program.
TEMPLATED: dict[str, Family] = {
    "linear": candidates.propose_linear,
    "matmul": candidates.propose_matmul,
    "gated_mlp": candidates.propose_gated_mlp,
    "attention": attention.propose,
    "rope": rope.propose,
    "rope_interleaved": rope.propose,
}


def propose(request: Request) -> list[Candidate]:
    if request.device.kind != "cpu":
        raise Unfit("Its kernels run on the CPU; use device=cpu.")
    if native.compiler() is None:
        raise Unfit(native.NO_COMPILER)
    return TEMPLATED.get(request.workload.op.name, _propose_traced)(request)


def _propose_traced(request: Request) -> list[Candidate]:
    try:
        return search_space.propose(request)
    except Unfit as unfit:
        try:
            return candidates.propose_fused(request)
        except Untraceable as error:
            raise Unfit(f"{unfit} Nor is it a linear layer followed by one: {error}.") from None

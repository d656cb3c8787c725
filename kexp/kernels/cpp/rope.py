"""RoPE reads another column of its row, which no row program does, so it has a template of its own."""

import math

from kexp import ops
from kexp.kernels.cpp import sources
from kexp.kernels.cpp.rows import search_space
from kexp.kernels.cpp.rows.passes import C_TYPES
from kexp.kernels.cpp.rows.render import Tuning, comment
from kexp.kernels.family import Request
from kexp.records import Candidate


def rope_sources(dtype: str, interleaved: bool, tuning: Tuning, title: str) -> dict[str, str]:
    values = {"heading": [*comment(title), f"lanes={tuning.lanes}"], "tuning": tuning}
    return {
        "kernel.py": sources.fill("rope.py.jinja", dtype=dtype, threads=tuning.threads_source, **values),
        "kernel.cpp": sources.fill("rope.cpp", element=C_TYPES[dtype], interleaved=interleaved, **values),
        **sources.headers("rows.h"),
    }


def propose(request: Request) -> list[Candidate]:
    workload, op = request.workload, ops.load(request.workload.op)
    moved_bytes = 2 * math.prod(workload.shape) * ops.DTYPES[workload.dtype].itemsize
    space = search_space.shared_space(moved_bytes, request.device.threads) | {"unroll": {1: 0.0}}
    interleaved, title = op.name == "rope_interleaved", f"{op.name}: {op.formula}"
    return [
        search_space.candidate(tuning, rope_sources(workload.dtype, interleaved, tuning, title))
        for tuning in search_space.ranked(space)[: request.budget]
    ]

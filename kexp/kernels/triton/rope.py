"""Rotary embeddings in Triton. They pair columns, which a row program cannot."""

from kexp import ops
from kexp.kernels.family import Request
from kexp.kernels.triton.sources import fill
from kexp.records import Candidate

TILES = ((2048, 4), (1024, 4), (4096, 8), (512, 2))  # a program's elements and warps


def propose(request: Request) -> list[Candidate]:
    op = ops.load(request.workload.op)
    values = {
        "title": f"{op.name}: {op.formula}",
        "dtype": request.workload.dtype,
        "interleaved": op.name == "rope_interleaved",
    }
    return [
        Candidate(
            "triton",
            f"tiled_{elements}_w{warps}",
            fill("rope.py.jinja", elements=elements, warps=warps, **values),
            params={"layout": "tiled", "elements": elements, "warps": warps},
        )
        for elements, warps in TILES[: request.budget]
    ]

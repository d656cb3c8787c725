"""Batched matmul in C++: the GEMM for each matrix of the batch."""

from typing import NamedTuple

from kexp.kernels.cpp.gemm import COPYING_BLOCK_ROWS, DEEP
from kexp.kernels.cpp.rows.passes import C_TYPES
from kexp.kernels.cpp.sources import TILES, fill
from kexp.kernels.layer_specs import Bmm
from kexp.records import Candidate, DeviceSpec, Shape


class Config(NamedTuple):
    tile: str


def configs(spec: Bmm, shape: Shape, device: DeviceSpec) -> list[Config]:
    return [Config(tile) for tile in TILES]


def build(spec: Bmm, config: Config) -> Candidate:
    heading = f"bmm: a[i] @ b[i] for each i\nA {config.tile} register tile."
    values = {"dtype": spec.dtype, "element": C_TYPES[spec.dtype], "blocking": (COPYING_BLOCK_ROWS, DEEP)}
    sources = fill("bmm", "kernel.cpp", heading=heading, tile=TILES[config.tile], **values)
    return Candidate("cpp", f"tile{config.tile}", sources, params=config._asdict())

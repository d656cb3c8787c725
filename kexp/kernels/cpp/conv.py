"""Convolutions with epilogues in C++. A kernel takes its geometry at run time, so a model needs few builds."""

import math
from typing import Any, NamedTuple

from kexp.kernels.conv_spec import Conv
from kexp.kernels.cpp.gemm.epilogue import render_epilogue
from kexp.kernels.cpp.rows.passes import C_TYPES
from kexp.kernels.cpp.sources import TILES, fill, native_sources
from kexp.kernels.formula import epilogue_plan
from kexp.records import Candidate, DeviceSpec, Shape

SUMS = "convolve.cpp"  # the library that all epilogues share
BLOCK_ROWS = 512
SHALLOW, DEEP = 128, 512  # terms whose part of a panel stays in the L1 cache, and in L2


class Config(NamedTuple):
    method: str  # direct, depthwise, or winograd, which is direct for the calls that it does not suit
    tile: str
    block_rows: int
    block_depth: int


def configs(spec: Conv, shape: Shape, device: DeviceSpec) -> list[Config]:
    """The likeliest first, then those that change one choice that can matter."""
    own = spec.geometry
    method = "depthwise" if own.is_depthwise else "winograd" if own.suits_winograd else "direct"
    filters = own.filters // own.groups
    is_narrow = not own.is_depthwise and filters % 64 and (filters <= 48 or filters % 48 == 0)
    tile, other_tile = reversed(TILES) if is_narrow else TILES
    changes: list[tuple[bool, dict[str, Any]]] = [
        (True, {}),
        (method == "winograd", {"method": "direct"}),
        (True, {"tile": other_tile}),
        (True, {"block_rows": BLOCK_ROWS // 4}),
        (math.prod(own.kernel) * own.channels // own.groups > SHALLOW, {"block_depth": DEEP}),
    ]
    return [Config(method, tile, BLOCK_ROWS, SHALLOW)._replace(**change) for matters, change in changes if matters]


def build(spec: Conv, config: Config) -> Candidate:
    method, tile, block_rows, block_depth = config
    tuned = f"Method: {method}. A {tile} register tile, on up to {block_rows} pixels by {block_depth} terms at a time."
    epilogue = render_epilogue(epilogue_plan(spec.epilogue) if spec.epilogue else None, hoists_columns=True)
    values = {"dtype": spec.dtype, "elements": C_TYPES, "epilogue": epilogue, "tuning": config, "tile": TILES[tile]}
    kind = {"is_transposed": spec.geometry.is_transposed, "is_fused": spec.epilogue is not None}
    sources = fill("conv", "conv.cpp", heading=f"{spec.title}\n{tuned}", **values, **kind)
    sources |= native_sources("convolve", SUMS, **values)
    return Candidate("cpp", f"{method}-tile{tile}-m{block_rows}-k{block_depth}", sources, params=config._asdict())

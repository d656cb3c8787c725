"""GEMMs with epilogues in C++. All the layers of an op share one library, and only the tile needs its own build."""

from typing import Any, NamedTuple

from kexp.kernels.cpp.gemm.epilogue import render_epilogue
from kexp.kernels.cpp.rows.passes import C_TYPES
from kexp.kernels.cpp.sources import TILES, fill
from kexp.kernels.family import Unfit
from kexp.kernels.spec import Gemm, GemmChain
from kexp.ops.linear_int8 import MAX_DEPTH
from kexp.records import Candidate, DeviceSpec, Shape

X_BLOCK_BYTES = 512 << 10  # half of a typical L2 cache; the weight streams through the other half
MIN_BLOCK_ROWS = 96  # under this, fetching the weight again for each block costs more than x falling out of the cache
MAX_BLOCK_ROWS = 264
COPYING_BLOCK_ROWS = 528  # a weight that is not packed is copied once for each block
DEEP, SHALLOW = 512, 96  # K blocks whose part of a panel stays in the L2 cache, and in L1
MEMORY_BOUND_ROWS = 8  # up to here the time is that of reading the weight, however it is blocked
SPLIT_ROWS = 48  # for each thread, as in gemm.h


class Config(NamedTuple):
    tile: str
    block_rows: int
    block_depth: int
    split_rows: bool = False


def configs(spec: Gemm | GemmChain, shape: Shape, device: DeviceSpec) -> list[Config]:
    """The likeliest first, then those that change one choice that can matter at this MxNxK."""
    chain, m, k, threads = spec.chain if isinstance(spec, Gemm) else spec, shape[0], shape[-1], device.threads
    if chain.precision == "bfloat16" and chain.dtype != "float32":
        raise Unfit("it rounds only float32 to bfloat16")
    if chain.rest:
        raise Unfit("a GEMM that is followed by a row kernel is the compiler's")
    is_int8 = chain.precision == "int8"
    packed_rows = min(max(X_BLOCK_BYTES // (k if is_int8 else 4 * k), MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
    block = packed_rows if chain.layers[0].constant else COPYING_BLOCK_ROWS
    # An int8 weight is small enough to share, and a thread then multiplies the rows that it quantised.
    usual = [Config(tile, block, DEEP, is_int8) for tile in TILES]
    changes: list[tuple[bool, dict[str, Any]]] = [
        (True, {}),
        (m >= SPLIT_ROWS * threads > SPLIT_ROWS and m <= block * (threads - 1), {"split_rows": not is_int8}),
        (m > block, {"block_rows": 2 * block}),
        (m > MEMORY_BOUND_ROWS and k > SHALLOW and not is_int8, {"block_depth": SHALLOW}),
        (m > block // 2, {"block_rows": block // 2}),
    ]
    return [config._replace(**change) for matters, change in changes if matters for config in usual]


def build(spec: Gemm | GemmChain, config: Config) -> Candidate:
    chain, (tile, block_rows, block_depth, split_rows) = spec.chain if isinstance(spec, Gemm) else spec, config
    divided = "rows" if split_rows else "columns"
    tuned = (
        f"A {tile} register tile, blocks of {block_rows} rows by {block_depth} along K; threads split the {divided}."
    )
    layers = [vars(layer) | {"epilogue": render_epilogue(layer.epilogue)} for layer in chain.layers]
    values = {"dtype": chain.dtype, "elements": C_TYPES, "layers": layers, "tuning": config, "tile": TILES[tile]}
    entries = {"": "T"}  # the suffix of each function, and its type of x
    entries |= {"_on_bfloat16": "bfloat16"} if chain.precision == "bfloat16" else {}
    rounding = {"precision": chain.precision, "max_int8_depth": MAX_DEPTH, "entries": entries}
    sources = fill("gemm", "gemm.cpp", heading=f"{chain.title}\n{tuned}", entry=chain.entry, **values, **rounding)
    return Candidate("cpp", f"tile{tile}-m{block_rows}-k{block_depth}-{divided}", sources, params=config._asdict())

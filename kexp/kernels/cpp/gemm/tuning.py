"""The GEMM tunings that are worth timing. Only a change of tile needs a separate build."""

from dataclasses import dataclass, replace

from kexp.kernels.cpp.gemm.tiles import TILES, Tile
from kexp.records import Shape

X_BLOCK_BYTES = 512 << 10  # half of a typical L2 cache; the weight streams through the other half
MIN_BLOCK_ROWS = 96  # under this, fetching the weight again for each block costs more than x falling out of the cache
MAX_BLOCK_ROWS = 264
COPYING_BLOCK_ROWS = 528  # a weight that is not packed is copied once for each block
DEEP, SHALLOW = 512, 96  # K blocks whose part of a panel stays in the L2 cache, and in L1
MEMORY_BOUND_ROWS = 8  # up to here the time is that of reading the weight, however it is blocked
SPLIT_ROWS = 48  # for each thread, as in product.h


@dataclass(frozen=True)
class Tuning:
    tile: Tile
    block_rows: int
    block_depth: int
    split_rows: bool = False

    @property
    def name(self) -> str:
        return f"tile{self.tile.name}-m{self.block_rows}-k{self.block_depth}-{'rows' if self.split_rows else 'columns'}"

    def describe(self) -> str:
        return (
            f"A {self.tile.name} register tile, blocks of {self.block_rows} rows by {self.block_depth} terms, "
            f"and threads that divide the {'rows' if self.split_rows else 'columns'}."
        )


def tunings(shape: Shape, threads: int, packed: bool = True) -> list[Tuning]:
    """List tunings for this MxNxK: the likeliest first, then those that change one choice that can matter."""
    m, _, k = shape
    rows = min(max(X_BLOCK_BYTES // (4 * k), MIN_BLOCK_ROWS), MAX_BLOCK_ROWS) if packed else COPYING_BLOCK_ROWS
    found = []
    for tile in TILES:
        usual = Tuning(tile, rows, DEEP)
        changed = [
            (m >= SPLIT_ROWS * threads > SPLIT_ROWS and m <= rows * (threads - 1), replace(usual, split_rows=True)),
            (m > rows, replace(usual, block_rows=2 * rows)),
            (m > MEMORY_BOUND_ROWS and k > SHALLOW, replace(usual, block_depth=SHALLOW)),
            (m > rows // 2, replace(usual, block_rows=rows // 2)),
        ]
        found.append([usual, *(tuning for matters, tuning in changed if matters)])
    return [tuning for alike in zip(*found, strict=True) for tuning in alike]

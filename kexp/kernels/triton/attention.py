"""Tiled attention in Triton."""

import dataclasses
from dataclasses import dataclass

from kexp import ops
from kexp.kernels.family import Request, Unfit
from kexp.kernels.triton.rows.tiles import BUSY_PROGRAMS
from kexp.kernels.triton.sources import fill, power_of_two
from kexp.records import Candidate

MAX_HEAD_SIZE = 256
MAX_SPLITS = 32
MAX_CANDIDATES = 4  # each compiles a dozen times in validation, for the different masks


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    warps: int
    stages: int
    splits: int = 1


# For head sizes up to 64. Without tensor cores every matmul goes through registers, so tiles must be small.
MATRIX_UNITS = (Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(128, 128, 8, 2), Tile(64, 32, 4, 3))
PLAIN = (Tile(32, 32, 4, 2), Tile(64, 32, 8, 2), Tile(16, 32, 4, 2))


def propose(request: Request) -> list[Candidate]:
    workload = request.workload
    size = workload.shape[-1]
    if size > MAX_HEAD_SIZE:
        raise Unfit(f"its attention holds heads of up to {MAX_HEAD_SIZE}, and these have {size}.")
    values = {
        "formula": ops.load(workload.op).formula,
        "dtype": workload.dtype,
        "size": size,
        "padded_size": max(power_of_two(size), 16),
        # SDPA keeps float32 precision even under TF32, and tf32x3 nearly matches that.
        "precision": "tf32x3" if request.device.tf32 and workload.dtype == "float32" else "ieee",
    }
    return [
        Candidate(
            "triton",
            f"flash_{tile.queries}x{tile.keys}_w{tile.warps}_s{tile.stages}" + f"_by{tile.splits}" * (tile.splits > 1),
            fill("attention.py.jinja", tile=tile, **values),
            params={"layout": "split" if tile.splits > 1 else "flash", **dataclasses.asdict(tile)},
        )
        for tile in _tiles(request)[: min(request.budget, MAX_CANDIDATES)]
    ]


def _tiles(request: Request) -> list[Tile]:
    workload = request.workload
    (batch, heads, queries, size), options = workload.shape, workload.op.options
    keys, group = options.get("keys") or queries, options.get("group", 1)
    shrink = max(power_of_two(size) * ops.DTYPES[workload.dtype].itemsize // 256, 1)  # to fit shared memory
    found = []
    for tile in PLAIN if workload.dtype == "float32" else MATRIX_UNITS:
        height = max(min(tile.queries // shrink, power_of_two(group * queries)), 16)
        warps = tile.warps if height == tile.queries else 4
        whole = Tile(height, max(tile.keys // shrink, 16), warps, tile.stages)
        programs = batch * heads // group * -(-group * queries // height)
        splits = min(BUSY_PROGRAMS // power_of_two(programs), power_of_two(keys) // (4 * whole.keys), MAX_SPLITS)
        found += [dataclasses.replace(whole, splits=splits)] if splits > 1 and group * queries <= height else []
        found.append(whole)
    return list(dict.fromkeys(found))

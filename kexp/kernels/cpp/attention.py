"""Candidates for `attention`."""

from kexp.kernels.cpp.gemm.tiles import HEADERS, TILES, Tile
from kexp.kernels.cpp.rows.passes import C_TYPES
from kexp.kernels.cpp.sources import fill, headers
from kexp.kernels.family import Request
from kexp.records import Candidate

KEY_BLOCKS = (256, 128, 64)  # longer blocks rescale less often; the scores of the shortest fit the level-1 cache


def attention_sources(dtype: str, tile: Tile = TILES[0], key_block: int = KEY_BLOCKS[0]) -> dict[str, str]:
    """`kernel.py:kernel` has the op's signature, and a keyword `token_major`. It handles every shape."""
    values = {"dtype": dtype, "element": C_TYPES[dtype], "tile": tile, "key_block": key_block}
    return {
        "kernel.py": fill("attention.py.jinja", **values),
        "attention.cpp": fill("attention.cpp.jinja", **values),
        **headers(*HEADERS, "heads.h", "decode.h", "attention.h"),
    }


def propose(request: Request) -> list[Candidate]:
    workload = request.workload
    queries = workload.shape[2]
    keys = workload.op.options.get("keys") or queries
    # Block sizes that cover all the keys are equivalent, and a single query uses neither tile nor block.
    blocks = [block for block in KEY_BLOCKS if block == KEY_BLOCKS[0] or min(block, KEY_BLOCKS[0]) < keys]
    choices = [(tile, block) for block in blocks for tile in TILES]
    return [
        Candidate(
            "cpp",
            f"tile{tile.name}-keys{block}",
            attention_sources(workload.dtype, tile, block),
            params={"tile": tile.name, "key_block": block},
        )
        for tile, block in choices[: 1 if queries == 1 else request.budget]
    ]

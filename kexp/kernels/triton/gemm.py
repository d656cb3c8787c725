"""GEMMs in Triton, each with a row program as its epilogue."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kexp import ops
from kexp.kernels.family import Unfit
from kexp.kernels.rowir import launcher, trace
from kexp.kernels.rowir.leading import epilogue_declines
from kexp.kernels.rowir.nodes import Plan
from kexp.kernels.rowir.rendering import epilogue_operands
from kexp.kernels.spec import Gemm, GemmChain, Layer
from kexp.kernels.triton import rows
from kexp.kernels.triton.rows import Config as RowsConfig
from kexp.kernels.triton.rows.statements import Statements
from kexp.kernels.triton.sources import fill, power_of_two
from kexp.records import Candidate, DeviceSpec, Shape

MULTIPROCESSORS = 132  # of a large card. It only ranks the tiles, and the timing decides among them.
MAX_CANDIDATES = 6


class Config(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tf32: bool = False
    rest: RowsConfig | None = None  # of the row kernel that follows


# Largest first. `depth` is the K block for 16-bit operands.
MATRIX_UNITS = (
    *(Config(128, 256, 64, 8, 3), Config(128, 128, 64, 8, 4), Config(128, 64, 64, 4, 4), Config(64, 128, 64, 4, 4)),
    *(Config(64, 64, 64, 4, 4), Config(64, 32, 128, 4, 4), Config(32, 32, 128, 2, 4)),
    *(Config(16, 64, 128, 4, 4), Config(16, 32, 256, 2, 4), Config(16, 16, 256, 2, 4)),
)
# IEEE float32 cannot use tensor cores: every operand goes through registers, so K blocks are small.
PLAIN = (
    *(Config(128, 64, 16, 8, 3), Config(64, 64, 16, 4, 3), Config(32, 64, 16, 4, 3), Config(32, 32, 32, 4, 3)),
    *(Config(16, 32, 32, 4, 4), Config(16, 16, 64, 4, 4)),
)


def configs(spec: Gemm | GemmChain, shape: Shape, device: DeviceSpec) -> list[Config]:
    """The tiles that suit this MxNxK."""
    if spec.precision != "exact":
        raise Unfit(f"it has no {spec.precision} GEMM")
    (m, n, _), tf32 = shape, device.tf32 and spec.dtype == "float32"
    found: Sequence[Config] = MATRIX_UNITS
    if spec.dtype == "float32":
        found = [tile._replace(depth=tile.depth // 2, tf32=True) for tile in found] if tf32 else PLAIN

    def cost(tile: Config) -> int:
        """The elements that the busiest multiprocessor loads per step along K."""
        programs = math.ceil(m / tile.rows) * math.ceil(n / tile.columns)
        return math.ceil(programs / MULTIPROCESSORS) * (tile.rows + tile.columns)

    rest = rows.configs(*spec.rest, device)[0] if isinstance(spec, GemmChain) and spec.rest else None
    fitting = [tile._replace(rest=rest) for tile in found if tile.rows <= max(power_of_two(m), 16)]
    return sorted(fitting, key=cost)[:MAX_CANDIDATES]


def build(spec: Gemm | GemmChain, config: Config) -> Candidate:
    chain = spec.chain if isinstance(spec, Gemm) else spec
    plain = trace(lambda product: product.clone(), [torch.empty(2, 3, dtype=ops.DTYPES[chain.dtype])])
    plans = [layer.epilogue or plain for layer in chain.layers]
    kernels, ending = [], chain.entry
    if chain.rest and config.rest:
        kernels = rows.kernels_of(chain.rest[0].plan, config.rest.tiles, "rest")
        rest = launcher(chain.rest[0].plan, lambda place, stage: kernels[place].launch(place, stage))
        ending = f"{rest.replace('def kernel', 'def rest', 1)}\n\n{ending}"
    sources = fill(
        "gemm.py.jinja",
        [*(plan.stages[0].program for plan in plans), *(kernel.program for kernel in kernels)],
        tile=config,
        title=chain.title,
        dtype=chain.dtype,
        precise=any(plan.made[0].dtype == "float32" for plan in plans),
        layers=list(map(_layer, chain.layers, plans)),
        kernels=kernels,
        ending=ending,
    )
    name = f"product_{config.rows}x{config.columns}x{config.depth}_w{config.warps}_s{config.stages}"
    params = {key: value for key, value in config._asdict().items() if key != "rest"}
    return Candidate("triton", name, sources, params={"layout": "product"} | params)


def _layer(layer: Layer, plan: Plan) -> dict[str, Any]:
    """What the template needs to write one layer, with `plan` as its epilogue."""
    program, read = plan.stages[0].program, epilogue_operands(plan)
    steps = Statements(program, given=[plan.lead])
    pointers = [f"{name}_ptr" for name in ("x", "weight", "bias", *(operand.name for operand in read), "out")]
    return vars(layer) | {
        "plan": plan,
        "tensors": read.values(),
        "parameters": [*pointers, *(steps.names[name] for name in program.numbers), "rows", "width", "depth"],
        "lines": [*steps.lines(range(len(program.nodes))), *map(steps.store, program.outputs)],
        "declines": epilogue_declines(plan),
    }

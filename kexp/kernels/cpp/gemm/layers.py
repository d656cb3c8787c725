"""Sources for linear layers with epilogues. Any number of layers share one library."""

from collections.abc import Sequence
from dataclasses import dataclass

from kexp.kernels.cpp.gemm.epilogue import PLAIN, Epilogue
from kexp.kernels.cpp.gemm.tiles import HEADERS
from kexp.kernels.cpp.gemm.tuning import Tuning
from kexp.kernels.cpp.rows.passes import C_TYPES
from kexp.kernels.cpp.rows.render import comment
from kexp.kernels.cpp.sources import fill, headers


@dataclass(frozen=True)
class Layer:
    """Becomes the function `name(x, weight, bias, *operands)`, which is `epilogue(x @ weight.T + bias, *operands)`.

    It handles any M, N and K that its epilogue does, and `bias` may be None.
    """

    name: str
    epilogue: Epilogue = PLAIN
    transposed: bool = False  # the weight is given as KxN
    constant: bool = True  # the weight is packed once; otherwise it is read anew on each call


def layer_sources(dtype: str, layers: Sequence[Layer], tuning: Tuning, title: str) -> dict[str, str]:
    """`kernel.py` defines the layers, and a caller may append to it. `tunings(shape, threads)[0]` suits any M."""
    values = {"dtype": dtype, "elements": C_TYPES, "layers": layers, "tuning": tuning, "tile": tuning.tile}
    return {
        "kernel.py": fill("product.py.jinja", heading=comment(title) + comment(tuning.describe()), **values),
        "product.cpp": fill("product.cpp.jinja", **values),
        **headers(*HEADERS, "product.h"),
    }

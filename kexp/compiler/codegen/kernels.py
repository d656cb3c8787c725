"""The C++ files for a model's kernel calls. Call sites with the same computation share a file."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import torch

from kexp.compiler.passes.formulas import Formula, epilogue
from kexp.compiler.passes.fusion import Gemm
from kexp.kernels.cpp import attention
from kexp.kernels.cpp.gemm import tuning
from kexp.kernels.cpp.gemm.epilogue import PLAIN
from kexp.kernels.cpp.gemm.layers import Layer, layer_sources
from kexp.kernels.cpp.gemm.tiles import TILES
from kexp.kernels.cpp.rope import rope_sources
from kexp.kernels.cpp.rows import render, search_space
from kexp.kernels.cpp.sources import HERE
from kexp.kernels.rowir.nodes import Plan
from kexp.kernels.rowir.tracer import dtype_name
from kexp.records import Candidate
from kexp.runtime.guards import prefetch

Spec = dict[str, Any]  # what the runtime needs to bind a kernel

TILE_NAMES = {tile.name: tile for tile in TILES}
PREFETCH = (HERE / "templates/prefetch.cpp").read_text()
USUAL_ROWS = 128  # the row count that an untuned kernel's parameters are chosen for


class Kernels:
    """`chosen` maps a label to its winning candidate, or None. Of a `cpp` winner, only the parameters are used."""

    def __init__(self, chosen: Mapping[str, Candidate | None]) -> None:
        self.chosen = chosen
        # Include every header: the build cache is keyed by all headers beside a source, so models then share builds.
        self.sources = {f"kernels/{path.name}": path.read_text() for path in sorted(HERE.glob("include/*.h"))}
        self._files: dict[tuple[Any, ...], str] = {}
        self.entries: dict[str, str] = {}  # by label: the promoted kernels that are called with tensors
        for label, candidate in chosen.items():
            if (
                candidate
                and candidate.family not in ("cpp", "compile")
                and not any(".cpp" in name for name in candidate.sources)
            ):
                folder = f"promoted/{candidate.sha256[:16]}"
                self.sources |= {f"{folder}/{name}": text for name, text in candidate.sources.items()}
                self.entries[label] = f"{folder}/{candidate.entry}"

    def wanted(self, label: str) -> bool:
        """Whether to use kexp's C++ kernel for this label."""
        return label not in self.chosen or getattr(self.chosen[label], "family", None) == "cpp"

    def product(self, product: Gemm, dtype: torch.dtype, n: int) -> Spec:
        tuned = self._tuned(tuning.tunings((USUAL_ROWS, n, product.depth), 1)[0], product.labels[0])
        formula = product.formula
        key = ("linear", dtype, tuned.tile, formula and (formula.text, formula.operands))
        if key not in self._files:
            layer = Layer("linear", (formula and epilogue(formula)) or PLAIN)
            files = layer_sources(dtype_name(dtype), [layer], tuned, "")
            self._add(key, "_".join(["linear", *(formula.names[:3] if formula else ())]), files, formula)
        return {
            "file": self._files[key],
            "function": "run_linear",
            "tile": tuned.tile.name,
            "blocking": [tuned.block_rows, tuned.block_depth, tuned.split_rows],
            "weights": product.weights,
            "biases": product.biases,
            "transposed": product.transposed,
        }

    def attention(self, label: str, dtype: torch.dtype) -> tuple[Spec, int]:
        """Return the attention kernel's spec, and the number of keys per block."""
        params = self._params(label)
        tile = TILE_NAMES[params.get("tile", TILES[0].name)]
        if (key := ("attention", dtype, tile)) not in self._files:
            self._add(key, "attention", attention.attention_sources(dtype_name(dtype), tile))
        return {"file": self._files[key], "function": "run_attention"}, params.get("key_block", attention.KEY_BLOCKS[0])

    def rope(self, label: str, dtype: torch.dtype) -> Spec:
        tuned = self._tuned(render.Tuning(), label)
        if (key := ("rope", dtype, tuned.lanes)) not in self._files:
            self._add(key, "rope", rope_sources(dtype_name(dtype), False, tuned, "rope"))
        return {"file": self._files[key], "function": "rope"}

    def rows(self, formula: Formula, plan: Plan) -> Spec:
        """Keeps the default threads and stores, which suit any row count; a tuning was measured at only one."""
        usual = search_space.ranked(search_space.space(plan, [(USUAL_ROWS, formula.width)], 1))[0]
        tuned, name = self._tuned(usual, formula.label), _identifier(formula.label.split()[0])
        if (key := ("rows", formula, tuned)) not in self._files:
            self._add(key, name, render.render(name, "the formula above", plan, tuned), formula)
        return {"file": self._files[key], "function": f"{name}_rows"}

    def _params(self, label: str) -> dict[str, Any]:
        return candidate.params if (candidate := self.chosen.get(label)) else {}

    def _tuned(self, usual: Any, label: str) -> Any:
        params = {key: value for key, value in self._params(label).items() if hasattr(usual, key)}
        return dataclasses.replace(usual, **params | ({"tile": TILE_NAMES[params["tile"]]} if "tile" in params else {}))

    def _add(self, key: tuple[Any, ...], stem: str, files: dict[str, str], formula: Formula | None = None) -> None:
        [text] = [text for name, text in files.items() if name.endswith(".cpp")]
        text = "".join(f"// {line}\n" for line in (formula.text.splitlines() if formula else ())) + text
        self._files[key] = file = f"kernels/{_identifier(stem)}_{hashlib.sha256(text.encode()).hexdigest()[:8]}.cpp"
        self.sources[file] = text
        self.sources[prefetch.FILE] = PREFETCH


def _identifier(text: str) -> str:
    return re.sub(r"\W+", "_", text, flags=re.ASCII)[:40]

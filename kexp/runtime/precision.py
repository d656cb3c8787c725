"""Reads precision.json, which a bundle has if it rounds: smoothing factors, and the weights that were judged."""

import ctypes
import json
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from kexp.runtime.flat import is_plain
from kexp.runtime.structure import Pair, joined

FILE = "precision.json"
STEPS, MIDDLE = 4, 128  # a smoothing factor is stored as one byte: 2 ** ((byte - MIDDLE) / STEPS)
_FACTORS = [2 ** ((byte - MIDDLE) / STEPS) for byte in range(256)]


def smoothing_factors(stored: str) -> torch.Tensor:
    return torch.tensor([_FACTORS[byte] for byte in bytes.fromhex(stored)], dtype=torch.float32, device="cpu")


def checksum(weight: torch.Tensor) -> int | None:
    """The CRC-32 of its values, or None where they cannot be read."""
    if not (is_plain(weight) and weight.is_cpu):
        return None
    dense = weight.detach().contiguous()
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.nbytes else 0


class Judged:
    """Weights are named by their paths in the model that was traced."""

    def __init__(self, folder: Path) -> None:
        stored = json.loads((folder / FILE).read_bytes())
        self._smoothing: Mapping[str, str] = stored["smoothing"]
        self._checksums: Mapping[str, int] = stored["checksums"]
        self._has_warned = False

    def smoothing(self, name: str) -> torch.Tensor | None:
        return smoothing_factors(self._smoothing[name]) if name in self._smoothing else None

    def other_weights(self, pairs: Sequence[Pair]) -> str | None:
        """A message, if these modules' parameters are not those that were judged."""
        return self._difference(
            (joined(pair.traced, name), weight)
            for pair in pairs
            for name, weight in pair.module.named_parameters(recurse=False)
        )

    def warn_if_other(self, names: Sequence[str], weights: Sequence[torch.Tensor]) -> None:
        """For weights that are packed, which may have changed since `apply`."""
        if message := self._difference(zip(names, weights, strict=True)):
            warnings.warn(message, stacklevel=2)

    def _difference(self, weights: Iterable[tuple[str, torch.Tensor]]) -> str | None:
        for name, weight in () if self._has_warned else weights:
            if name in self._checksums and checksum(weight) != self._checksums[name]:
                self._has_warned = True
                return (
                    f"This bundle computes in lower precision, and {name} is not the weight that its accuracy was "
                    "judged on. Its loss is unknown with these weights; tune again with them."
                )
        return None

"""`fits` and `grown` with their usual case in C, since a decoding step calls each twice for every layer.

The C functions read a tensor's fields, and compare them with those of an ordinary tensor that nothing else refers to.
They pass any other call on to the Python functions, which define the result.
"""

import ctypes
import functools
from typing import Any

import torch

from kexp.runtime import flat, kv_cache
from kexp.runtime.guards.spans import WORD, words, words_at
from kexp.runtime.guards.tensor_fields import offsets

FILE = "kernels/shortcuts.cpp"
CPU = torch.device("cpu")
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64)


def in_c(library: ctypes.CDLL) -> dict[str, Any]:
    """Return the names to replace in a flat forward's module."""
    if (ordinary := _ordinary()) is None:
        return {}
    functions = flat.fits, kv_cache.grown, kv_cache._reinterpret_tensor
    known = ordinary + words([kv_cache.MIN_BYTES, kv_cache.OWN_REFERENCES, *map(id, (torch.Tensor, CPU, *functions))])
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    return {name: make((f"kexp_{name}", library))((known, *functions)) for name in ("fits", "grown")} | {"CPU": CPU}


@functools.cache
def _ordinary() -> bytes | None:
    """The start of `Known` in shortcuts.cpp. None if this torch or Python keeps a field in another way."""
    if (at := offsets()) is None or (at.storage, at.data) != (2 * WORD, 2 * WORD):  # one word of reference counts
        return None
    with torch.inference_mode(False):
        probes = [torch.empty(1, dtype=dtype, device=CPU) for dtype in DTYPES]
    with torch.inference_mode():
        unversioned = torch.empty(1, dtype=torch.float32, device=CPU)
    storage = probes[0].untyped_storage()
    storage_at, python_at, references = storage._cdata, id(storage), _word(id(storage))
    del storage
    codes = [_word(probe._cdata + at.dtype) & 0xFFFF for probe in probes]
    is_kept = _word(storage_at + at.python) == python_at and _word(python_at) == references - 1
    if not is_kept or len(set(codes)) < len(codes):
        return None
    keys = (_word(x._cdata + at.keys) for x in (probes[0], unversioned))
    alone = _word(probes[0]._cdata + WORD), _word(storage_at + WORD), references - 1
    dtypes = (word for dtype, code in zip(DTYPES, codes, strict=True) for word in (id(dtype), code, dtype.itemsize))
    return words([*at, *keys, *alone, _word(storage_at + at.data + WORD), *dtypes])


def _word(address: int) -> int:
    return words_at(address, WORD)[0]

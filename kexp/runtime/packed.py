"""The process-wide cache of packed weights. A copy is used only while up to date, and is freed with its weight.

A copy is keyed by its owner, its format and its source tensors. The cache references no source tensor, not even weakly,
since `torch.utils.swap_tensors` rejects a referenced tensor. It identifies a tensor by its `__dict__`, which is swapped
along with the data, and watches the storage.

Threads need no lock: at worst two pack the same weight, and each uses its own copy.
"""

import contextlib
import contextvars
import itertools
import sys
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kexp.runtime.huge_pages import allocate as allocate
from kexp.runtime.samples import has_memory, sample_lines

ALLOCATION_ERRORS = (OSError, MemoryError, RuntimeError)  # of mmap, Python and torch
NO_MEMORY = "a weight whose storage has been freed"

_Key = tuple[Any, ...]  # the owner's number, the format, and the id of each source's `__dict__`


@dataclass(frozen=True)
class Packing:
    """The memory and packing time of the live packed copies."""

    copies: int
    nbytes: int
    elapsed_ns: int


class _Identity:
    """Keeps a tensor's `__dict__` alive, so that its id cannot be reused."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._attributes = vars(tensor)

    def is_alive(self) -> bool:
        return sys.getrefcount(self._attributes) > 2  # this object's reference, and the argument


class _StorageRef(weakref.ref[torch.UntypedStorage]):
    key: _Key = ()  # until it is set


@dataclass(eq=False, slots=True)
class Copy:
    data: torch.Tensor
    stamps: list[tuple[Any, ...]]
    lines: list[memoryview]  # views of the sources' memory: safe to read only while the stamps match
    sampled: bytes  # what the lines held when the copy was made
    sources: list[_Identity]
    storages: list[_StorageRef]
    elapsed_ns: int
    cached: bool = True


_copies: dict[_Key, Copy] = {}
_identities: weakref.WeakValueDictionary[int, _Identity] = weakref.WeakValueDictionary()
_exempt: dict[int, _Identity] = {}
_numbers = itertools.count()


class Owner:
    """One applied bundle's part of the cache.

    Owners share no copies. So undoing one leaves the others intact, each timed arm has its own addresses, and a format
    need not include the kernels' version, which the bundle fixes.
    """

    def __init__(self, pack: bool) -> None:
        self.pack = pack  # whether to copy a weight that could be read in place
        self.short_of_memory = False
        self.number = number = next(_numbers)
        weakref.finalize(self, _drop_where, lambda key: key[0] == number)

    @property
    def nbytes(self) -> int:
        return sum(copy.data.nbytes for key, copy in _copies.copy().items() if key[0] == self.number)

    def clear(self) -> None:
        _drop_where(lambda key: key[0] == self.number)

    def run(self, kernel: Callable[..., Any], *args: Any) -> Any:
        """Call a kernel, owning what it packs meanwhile. If it declines, raise, so that the flat forward falls back."""
        token = _running.set(self)
        try:
            result = kernel(*args)
        finally:
            _running.reset(token)
        if result is NotImplemented:
            raise NotImplementedError
        return result


_running: contextvars.ContextVar[Owner | None] = contextvars.ContextVar("running", default=None)


class PackedWeights:
    """A kernel's interface to the cache. Each instance is its own format: the layout that its `pack` produces."""

    def __init__(self, pack: Callable[..., torch.Tensor]) -> None:
        self._pack = pack
        self._format = number = next(_numbers)
        weakref.finalize(self, _drop_where, lambda key: key[1] == number)

    def get(self, weight: torch.Tensor) -> torch.Tensor | None:
        """The packed copy, or None where the kernel must read the weight itself."""
        owner = _running.get()
        copy = _copies.get((owner and owner.number, self._format, id(vars(weight))))
        if copy is not None and copy.stamps[0] == _stamp(weight) and b"".join(copy.lines) == copy.sampled:
            return copy.data  # fast path: same result as `fetch`, in half the time
        del copy
        return self.get_with(weight)

    def get_with(self, weight: torch.Tensor, *others: torch.Tensor) -> torch.Tensor | None:
        """The same for a copy that depends on other tensors too: `pack(weight, *others)`."""
        owner = _running.get()
        may_pack = owner is None or (owner.pack and not owner.short_of_memory)
        try:
            if may_pack and (copy := fetch(owner, self._format, (weight, *others), self._pack)):
                return copy.data
        except ALLOCATION_ERRORS:
            if owner is not None:
                owner.short_of_memory = True
        if not has_memory(weight):
            raise RuntimeError(f"A kernel was given {NO_MEMORY}.")
        return None


def fetch(
    owner: Owner | None, format: Hashable, sources: Sequence[torch.Tensor], pack: Callable[..., torch.Tensor]
) -> Copy | None:
    """Return `pack(*sources)`, from the cache if it is up to date. Return None if a source must not be copied.

    That is one that is exempt, has been freed, or was made in inference mode and so has no version counter.
    """
    key = (owner and owner.number, format, *map(id, map(vars, sources)))
    copy = _copies.get(key)
    if copy is not None and copy.stamps == list(map(_stamp, sources)):
        if b"".join(copy.lines) == copy.sampled:
            return copy
        if owner is not None:  # the same update may have changed other weights outside their sampled lines
            owner.clear()
    del copy
    _drop(key)  # frees the stale copy before another is made
    if any(source.is_inference() or id(vars(source)) in _exempt or not has_memory(source) for source in sources):
        return None
    return _make(key, sources, pack)


def report(weights: Iterable[torch.Tensor]) -> Packing:
    """Total the cost of the copies of these weights, over all kernels and applied bundles."""
    wanted = {id(attributes): attributes for attributes in map(vars, weights)}.keys()
    held = [copy for key, copy in _copies.copy().items() if not wanted.isdisjoint(key[2:])]
    return Packing(len(held), sum(copy.data.nbytes for copy in held), sum(copy.elapsed_ns for copy in held))


def refresh(weights: Iterable[torch.Tensor]) -> None:
    """Drops all copies made from these weights' storages. Needed after a sparse edit through `.data` or NumPy."""
    for weight in weights:
        for key in _keys_on(weight):
            _drop(key)


@contextlib.contextmanager
def kept_through_a_move(weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """The block gives weights other memory with the same values, and their copies are not made again."""
    known = {id(vars(weight)): weight for weight in weights}
    found = [(key, copy, [known.get(one) for one in key[2:]]) for key, copy in _copies.copy().items()]
    kept = [(key, copy, sources) for key, copy, sources in found if _is_current(copy, sources)]
    yield
    for key, copy, sources in kept:
        _make(key, sources, lambda *_, data=copy.data: data).elapsed_ns = copy.elapsed_ns  # type: ignore[arg-type]


def _is_current(copy: Copy, sources: Sequence[Any]) -> bool:
    is_known = all(source is not None for source in sources)
    return is_known and copy.stamps == list(map(_stamp, sources)) and b"".join(copy.lines) == copy.sampled


def exempt(weights: Iterable[torch.Tensor]) -> None:
    """Make every kernel read these weights in place, which is slower but needs no second copy."""
    for key, identity in _exempt.copy().items():
        if not identity.is_alive():
            _exempt.pop(key, None)
    for weight in weights:
        _exempt[id(vars(weight))] = _identity(weight)
        refresh([weight])


def _stamp(tensor: torch.Tensor) -> tuple[Any, ...]:
    storage_bytes = tensor.untyped_storage().nbytes()
    return tensor.data_ptr(), tensor._version, tensor.shape, tensor.stride(), tensor.dtype, storage_bytes


def _identity(tensor: torch.Tensor) -> _Identity:
    return _identities.setdefault(id(vars(tensor)), _Identity(tensor))


def _make(key: _Key, sources: Sequence[torch.Tensor], pack: Callable[..., torch.Tensor]) -> Copy:
    for other in itertools.chain.from_iterable(map(_keys_on, sources)):  # views die before their storage does
        if (copy := _copies.get(other)) and not all(source.is_alive() for source in copy.sources):
            _drop(other)
    start_ns = time.perf_counter_ns()
    stamps, detached = list(map(_stamp, sources)), [source.detach() for source in sources]
    lines = [line for tensor in detached for line in sample_lines(tensor)]
    sampled = b"".join(lines)  # before packing, so that another thread's edit during it shows on the next call
    data = pack(*detached)
    storages = [_StorageRef(tensor.untyped_storage(), lambda _: _drop(key)) for tensor in detached]
    for storage in storages:
        storage.key = key
    elapsed_ns = time.perf_counter_ns() - start_ns
    copy = Copy(data, stamps, lines, sampled, list(map(_identity, sources)), storages, elapsed_ns)
    _drop(key)  # another thread may have made one meanwhile
    _copies[key] = copy
    return copy


def _keys_on(tensor: torch.Tensor) -> list[_Key]:
    """Return the keys of the copies that were made from this tensor's storage."""
    if not torch._C._has_storage(tensor):
        return []
    return [ref.key for ref in weakref.getweakrefs(tensor.untyped_storage()) if isinstance(ref, _StorageRef)]


def _drop(key: _Key) -> None:
    """Evict a copy. A running forward keeps the data alive for as long as it needs it."""
    if copy := _copies.pop(key, None):
        copy.cached = False
        copy.storages.clear()


def _drop_where(condition: Callable[[_Key], bool]) -> None:
    for key in filter(condition, _copies.copy()):
        _drop(key)

"""Runs a module through its flat forwards, and falls back to its original code when a guard fails."""

import ctypes
import functools
import operator
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

from kexp.runtime import fallbacks, idle, packed
from kexp.runtime.binding import NO_KERNEL, OUT_OF_MEMORY, Binder, Unbindable
from kexp.runtime.cuda_graph import Graphed
from kexp.runtime.fallbacks import NO_GRAPH, OTHER_ARGUMENTS, Fallback, FallbackError
from kexp.runtime.flat import MAX_KEPT_BYTES, Declined, Scratch
from kexp.runtime.forwards import Forwards
from kexp.runtime.guards import spans
from kexp.runtime.guards.paths import follow
from kexp.runtime.guards.snapshot import Guard, Snapshot
from kexp.runtime.guards.weights import WeightGuard
from kexp.runtime.idle import Cause, Idle
from kexp.runtime.override import Bypass, Override
from kexp.runtime.structure import is_inside

_requires_grad = operator.attrgetter("requires_grad")


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Map a call's arguments to names. Positional ones beyond `names` are keyed by their index."""
    if len(args) > len(names):
        names = [*names, *map(str, range(len(names), len(args)))]
    return dict(zip(names, args, strict=False), **kwargs)


@dataclass(eq=False)
class AppliedModel:
    """State shared by all the regions of one model."""

    kernels: dict[str, Any]  # a library for each C++ file, and a function for each other entry
    forwards: Forwards
    owner: packed.Owner  # owns the packed weights
    regions: list["Dispatcher"] = field(default_factory=list)
    scratch: list[Scratch] = field(default_factory=list)  # free buffers
    left_out: dict[str, Fallback] = field(default_factory=dict)  # by path: the regions that could not be installed
    uncovered: list[str] = field(default_factory=list)  # the paths of the modules that the bundle has nothing for
    kernel_failure: str | None = None
    strict: bool = False
    has_warned: bool = False
    is_undone: bool = False
    bypassing: int = 0  # how many calls are running past inner regions
    may_bypass: bool = True
    lock: threading.RLock = field(default_factory=threading.RLock)

    def __post_init__(self) -> None:
        _models.add(self)

    def release(self) -> None:
        """Frees the copies and the scratch memory. A forward that is running keeps what it uses until it ends."""
        with self.lock:
            self.unbind()
            self.owner.clear()
            self.scratch.clear()

    def unbind(self) -> None:
        """Make each region evaluate its guards and bind its weights again."""
        with self.lock:
            for region in self.regions:
                region.state = region.idling = None

    def warn_once(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"{message} The original code runs meanwhile; see handle.explain().", stacklevel=2)


_models: weakref.WeakSet[AppliedModel] = weakref.WeakSet()


def _unlock_after_fork() -> None:
    """The thread that held a lock does not exist in the child."""
    for shared in _models:
        shared.lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)


@dataclass(eq=False)
class FlatForward:
    """One flat forward, specialised to one set of argument names and one control-flow path."""

    file: str
    arguments: Sequence[str]
    bound: Sequence[Sequence[Any]]
    kernel_calls: Mapping[str, int]  # in one call, by label
    cuda_graph: bool = False
    positional: int | None = None  # how many arguments must be passed by position, where a decorator can tell
    calls: int = 0


@dataclass
class _State:
    snapshot: Snapshot
    weights: WeightGuard
    ready: dict[FlatForward, Callable[..., Any] | str] = field(default_factory=dict)  # or why binding failed

    def changed(self) -> bool:
        return self.snapshot.changed() or self.weights.changed()


@dataclass(eq=False)
class Dispatcher:
    module: nn.Module
    path: str
    parameters: Sequence[str]
    variants: dict[frozenset[str], list[FlatForward]]
    guards: Sequence[Guard]
    shared: AppliedModel
    state: _State | None = None
    failed: Sequence[Guard] = ()  # of the last snapshot
    fallbacks: dict[Hashable, Fallback] = field(default_factory=dict)
    idling: Idle | None = None
    override: Override = field(init=False)

    def flat_forwards(self) -> list[FlatForward]:
        return [variant for alike in list(self.variants.values()) for variant in alike]

    def calls(self) -> int:
        return sum(variant.calls for variant in self.flat_forwards())

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        idling, shared = self.idling, self.shared
        if idling is not None:
            if idling.cause.holds(args):
                return self._run_idle(idling, args, kwargs)
            self.idling = None
        if torch.compiler.is_compiling():  # as it is during `torch.export`
            return NotImplemented
        if reason := fallbacks.TRAINING if self.module.training else _unusual_mode():
            return self._fall_back(reason, cause=idle.in_mode(self.module, reason))
        arguments = by_name(self.parameters, args, kwargs)
        variants = self.variants.get(names := frozenset(arguments))
        if not variants or len(arguments) != len(args) + len(kwargs):
            return self._fall_back(OTHER_ARGUMENTS, names, lambda: fallbacks.other_names(names, self.variants))
        was_short = shared.owner.short_of_memory
        result = self._try_forwards(arguments, args, variants)
        if shared.owner.short_of_memory and not was_short:  # the copies made so far would starve the activations
            shared.release()
            if result is NotImplemented:
                return self._run_short_of_memory(args, kwargs)
        return result

    def warm(self) -> _State | Fallback:
        """Bind all the flat forwards, which packs their weights, or return why they cannot run now."""
        state = self.state if self.state and not self.state.changed() else self._renew(self.state)
        if problem := state.snapshot.problem() or state.weights.problem:
            return Fallback(problem)
        prepared = [self._prepare(state, variant) for variant in self.flat_forwards()]
        return next((Fallback(one) for one in prepared if isinstance(one, str)), state)

    def _run_idle(self, idling: Idle, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the original code, past the inner regions that the same cause makes fall back."""
        idling.fallback.count += 1
        shared, bypass = self.shared, idling.bypass
        if bypass is None:  # they have all been called once by now
            inner = {one: its.cause for one in shared.regions if is_inside(one.path, self.path) and (its := one.idling)}
            implied = [one.override for one, cause in inner.items() if idle.is_implied(cause, idling.cause)]
            bypass = idling.bypass = Bypass(implied)
        elif not idling.fallback.count % idle.RECHECK_CALLS:
            self.idling = None
            return NotImplemented
        if not (bypass.overrides and shared.may_bypass):
            return NotImplemented
        shared.bypassing += 1
        try:
            return bypass.call(self.module, args, kwargs)
        finally:
            shared.bypassing -= 1

    def _try_forwards(self, arguments: dict[str, Any], args: Sequence[Any], variants: list[FlatForward]) -> Any:
        shared, state = self.shared, self.state
        if state is None or state.changed():
            state = self._renew(state)
        if problem := state.snapshot.problem() or state.weights.problem:
            return self._failed_guard(state.snapshot, problem)
        if torch.is_grad_enabled() and any(map(_requires_grad, state.snapshot.tensors)):
            weight = next(filter(_requires_grad, state.snapshot.tensors))
            return self._fall_back(fallbacks.GRADIENTS, cause=idle.with_gradients(self.module, weight))
        try:
            scratch = shared.scratch.pop()
        except IndexError:
            scratch = Scratch()
        result, reason, detail = NotImplemented, OTHER_ARGUMENTS, None
        declines: list[tuple[str, Declined]] = []
        for variant in variants:
            if variant.positional not in (None, len(args)):
                continue
            forward = state.ready.get(variant) or self._prepare(state, variant)
            if isinstance(forward, str):
                reason, detail = forward, None
                continue
            try:
                result = forward(arguments, scratch, torch.get_num_threads())
            except FallbackError:
                raise
            except Exception as error:  # no edit outlasts it, so the original code can run, or raise it properly
                if _is_out_of_memory(error):
                    shared.owner.short_of_memory = not shared.strict  # or every later call would raise too
                    return self._fall_back(OUT_OF_MEMORY)
                reason = f"{type(error).__name__} in a flat forward"
                detail = f"{reason}: {error}".splitlines()[0]
            finally:
                if scratch.log.entries:
                    scratch.log.close(undo=result is NotImplemented)
            if result is not NotImplemented:
                variant.calls += 1
                if variant is not variants[0]:  # the next call is likely to be like this one
                    self.variants[frozenset(arguments)] = sorted(variants, key=lambda other: other is not variant)
                break
            if scratch.declined:
                declines.append((variant.file, scratch.declined))
                scratch.declined = None
        if scratch.nbytes <= MAX_KEPT_BYTES and not shared.owner.short_of_memory:
            shared.scratch.append(scratch)
        if result is not NotImplemented:
            return result
        if reason == OTHER_ARGUMENTS:
            return self._other_arguments(arguments, args, variants, declines)
        if reason == NO_KERNEL and all(self._prepare(state, one) == NO_KERNEL for one in self.flat_forwards()):
            return self._fall_back(reason, cause=idle.for_good(self.module))
        return self._fall_back(reason, explain=lambda: detail)

    def _failed_guard(self, snapshot: Snapshot, problem: str) -> Any:
        if not (guard := snapshot.failed_guard(problem)):
            return self._fall_back(problem)
        if not isinstance(value := follow(self.module, guard.path), torch.Tensor):
            cause = idle.with_failed_guard(self.module, snapshot.watch_path(guard.path))
            return self._fall_back(problem, cause=cause, warn=False)  # it may stop only a part of the bundle
        traced = fallbacks.traced_placement(problem)
        return self._fall_back(problem, cause=idle.with_other_weight(self.module, value, *traced) if traced else None)

    def _other_arguments(
        self, arguments: dict[str, Any], args: Sequence[Any], variants: list[FlatForward], declines: list[Any]
    ) -> Any:
        """Fall back, and note the check of the forward that got furthest."""
        if not declines:
            traced = " or ".join(sorted({str(variant.positional) for variant in variants}))
            detail = f"it was given {len(args)} of its arguments by position, and was traced with {traced}"
            return self._fall_back(OTHER_ARGUMENTS, detail, lambda: detail)
        forwards, (file, declined) = self.shared.forwards, max(declines, key=lambda each: each[1].line)
        tensors = [value for value in declined.values.values() if isinstance(value, torch.Tensor)]
        key = file, declined.line, *((x.dtype, x.dim(), x.requires_grad) for x in tensors)
        cause, is_complete = None, len(declines) == len(self.flat_forwards())
        if idle.needs_gradient(args):
            cause = idle.with_argument(self.module, idle.needs_gradient)
        elif args and is_complete and all(forwards.rejects_dtype(name, check, args[0]) for name, check in declines):
            cause = idle.with_argument(self.module, idle.has_dtype(args[0].dtype))
        return self._fall_back(OTHER_ARGUMENTS, key, lambda: forwards.explain(file, declined, arguments), cause)

    def _run_short_of_memory(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs the original code. If that fails too, the call was at fault, and later calls may pack again."""
        try:
            return type(self.module).forward(self.module, *args, **kwargs)
        except Exception:
            self.shared.owner.short_of_memory = False
            self.shared.release()
            raise

    def _fall_back(
        self,
        reason: str,
        key: Hashable = None,
        explain: Callable[[], str | None] = lambda: None,
        cause: Cause | None = None,
        warn: bool = True,
    ) -> Any:
        """Count a fallback. `explain` runs once for each key. Later calls check only `cause`, while it holds."""
        if (fallback := self.fallbacks.get((reason, key))) is None:
            fallback = self.fallbacks.setdefault((reason, key), Fallback(reason, explain()))
        fallback.count += 1
        if self.shared.strict:
            raise FallbackError(Fallback(reason, explain()).message(self.path))
        if cause:
            self.idling = Idle(cause, fallback)
        if cause and warn:
            self.shared.warn_once(fallback.message(self.path))
        return NotImplemented

    def _renew(self, stale: _State | None) -> _State:
        with self.shared.lock:
            if stale is not None and self.shared.bypassing:  # to a guard, each lifted override is a change
                self.shared.may_bypass = False
            if stale is not None:  # other regions must release the old weights too, even if never called again
                for region in self.shared.regions:
                    if region.state is not None and region.state.changed():
                        region.state = None
            if self.state is None:
                snapshot = self._snapshot(library := self.shared.kernels.get(spans.FILE))
                self.state = _State(snapshot, WeightGuard(snapshot.tensors, library))
            return self.state

    def _snapshot(self, library: ctypes.CDLL | None) -> Snapshot:
        """While one guard keeps failing, such as one on a counter, skip evaluating and watching the others."""
        if self.failed:
            snapshot = Snapshot(self.module, self.failed, library)
            if snapshot.failed and snapshot.is_static:
                return snapshot
        snapshot = Snapshot(self.module, self.guards, library)
        self.failed = snapshot.failed
        return snapshot

    def _prepare(self, state: _State, variant: FlatForward) -> Callable[..., Any] | str:
        with self.shared.lock:
            if variant not in state.ready:
                try:
                    forward = functools.partial(self.shared.forwards.function(variant.file), self._bind(state, variant))
                    count_failure = functools.partial(self._fall_back, NO_GRAPH)
                    state.ready[variant] = Graphed(forward, count_failure) if variant.cuda_graph else forward
                except Unbindable as error:
                    state.ready[variant] = str(error)
            return state.ready[variant]

    def _bind(self, state: _State, variant: FlatForward) -> tuple[Any, ...]:
        generated = functools.partial(self.shared.forwards.function, variant.file)
        for _ in range(2):  # an unversioned weight edit drops all copies, even those already bound, so retry
            binder = Binder(self.module, state.weights.ids, self.shared.kernels, self.shared.owner, generated)
            bound = tuple(binder.bind(*entry) for entry in variant.bound)
            if all(copy.cached for copy in binder.copies):
                break
        state.weights.watch(binder.copies)
        return bound


def _is_out_of_memory(error: Exception) -> bool:
    """torch's allocator for the CPU raises a plain RuntimeError."""
    messages = ("allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in messages)


def _unusual_mode() -> str | None:
    if torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps"):
        return fallbacks.AUTOCAST
    if torch._C._is_torch_function_mode_enabled() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return "a tracer or a torch mode"
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "a function transform"
    return None if torch.get_default_dtype() is torch.float32 else fallbacks.OTHER_DEFAULT_DTYPE

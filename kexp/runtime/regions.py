"""Runs a module through its flat forwards, and through its own code wherever a guard misses."""

import functools
import importlib
import operator
import threading
import types
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad

from kexp.runtime import native
from kexp.runtime.facts import ABSENT, Route, Snapshot, follow, route_text
from kexp.runtime.flat import MAX_KEPT_BYTES, Scratch, served
from kexp.runtime.graphs import Graphed
from kexp.runtime.products import Products, Unbindable
from kexp.runtime.weights import WeightGuard

OTHER_ARGUMENTS = "arguments of a kind that was not traced"

_requires_grad = operator.attrgetter("requires_grad")


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, however they were passed. Those beyond `names` go by their position."""
    if len(args) > len(names):
        names = [*names, *map(str, range(len(names), len(args)))]
    return dict(zip(names, args, strict=False), **kwargs)


def stand_in(module: nn.Module, function: Callable[..., Any]) -> types.MethodType:
    """`function` as the module's forward, with the signature of its own, which `generate` and the like inspect."""
    original = type(module).forward
    functools.update_wrapper(function, original).kexp_original = original  # type: ignore[attr-defined]
    function.__name__ = "forward"  # pickle stores a method by its name
    return types.MethodType(function, module)


@dataclass
class Shared:
    """What the regions of one model have in common."""

    kernels: dict[str, Any]  # a library for each C++ file, and a function for each other entry
    forward: Callable[[str], Callable[..., Any]]  # by file
    home: str  # the Python module that defines the model's class
    products: Products
    regions: list["Region"] = field(default_factory=list)
    scratch: list[Scratch] = field(default_factory=list)  # not in use now
    fallbacks: Counter[str] = field(default_factory=Counter)
    lock: threading.RLock = field(default_factory=threading.RLock)


@dataclass(eq=False)
class Variant:
    """One flat forward: for one set of argument names, and one way through the original code."""

    file: str
    bound: Sequence[Sequence[Any]]
    kernel_calls: Mapping[str, int]  # in one call, by label
    cuda_graph: bool
    calls: int = 0


@dataclass
class _State:
    snapshot: Snapshot
    weights: WeightGuard
    ready: dict[Variant, Callable[..., Any] | str] = field(default_factory=dict)  # or why it cannot be
    copies: list[torch.Tensor] = field(default_factory=list)  # of which only the address was bound

    def changed(self) -> bool:
        return self.snapshot.changed() or self.weights.changed()


@dataclass(eq=False)
class Region:
    module: nn.Module
    path: str
    parameters: Sequence[str]
    variants: dict[frozenset[str], list[Variant]]
    facts: Callable[[], tuple[dict[Route, str], list[tuple[Route, Route]]]]
    shared: Shared
    active: bool = True
    state: _State | None = None

    def forward(self) -> types.MethodType:
        module, run = self.module, self.run

        def forward(owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # A deep copy of the model gets this function too, with itself as the owner.
            if not torch.compiler.is_compiling() and owner is module and self.active:
                result = run(args, kwargs)
                if result is not NotImplemented:
                    return result
            return type(owner).forward(owner, *args, **kwargs)

        forward.kexp_region = self  # type: ignore[attr-defined]
        return stand_in(module, forward)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        shared = self.shared
        if reason := "training mode" if self.module.training else _unusual_mode():
            return self._fall_back(reason)
        arguments = by_name(self.parameters, args, kwargs)
        variants = self.variants.get(frozenset(arguments))
        if not variants or len(arguments) != len(args) + len(kwargs):
            return self._fall_back(OTHER_ARGUMENTS)
        state = self.state
        if state is None or state.changed():
            state = self._renew(state)
        if state.snapshot.problem:
            return self._fall_back(state.snapshot.problem)
        if torch.is_grad_enabled() and any(map(_requires_grad, state.snapshot.tensors)):
            return self._fall_back("gradients")
        try:
            scratch = shared.scratch.pop()
        except IndexError:
            scratch = Scratch()
        result, reason = NotImplemented, OTHER_ARGUMENTS
        for variant in variants:
            forward = state.ready.get(variant) or self._prepare(state, variant)
            if isinstance(forward, str):
                reason = forward
                continue
            try:
                result = forward(arguments, scratch, torch.get_num_threads())
            except Exception as error:  # nothing is written yet, so the original code can serve, or raise it properly
                reason = f"{type(error).__name__} in a flat forward"
            if result is not NotImplemented:
                variant.calls += 1
                if variant is not variants[0]:  # the next call is likely to be like this one
                    self.variants[frozenset(arguments)] = sorted(variants, key=lambda other: other is not variant)
                break
        if scratch.nbytes <= MAX_KEPT_BYTES:
            shared.scratch.append(scratch)
        return self._fall_back(reason) if result is NotImplemented else result

    def _fall_back(self, reason: str) -> Any:
        with self.shared.lock:
            self.shared.fallbacks[reason] += 1
        return NotImplemented

    def _renew(self, stale: _State | None) -> _State:
        with self.shared.lock:
            if stale is not None:  # regions that are not called must let go of the old weights too
                stale.ready.clear()
                for region in self.shared.regions:
                    if region.state is not None and region.state.changed():
                        region.state = None
            if self.state is None:
                snapshot = Snapshot(self.module, *self.facts())
                self.state = _State(snapshot, WeightGuard(snapshot.tensors))
            return self.state

    def _prepare(self, state: _State, variant: Variant) -> Callable[..., Any] | str:
        with self.shared.lock:
            if variant not in state.ready:
                self.shared.products.drop_stale()
                try:
                    bound = tuple(self._bind(state, *entry) for entry in variant.bound)
                    forward = functools.partial(self.shared.forward(variant.file), bound)
                    state.ready[variant] = Graphed(forward) if variant.cuda_graph else forward
                except Unbindable as error:
                    state.ready[variant] = str(error)
            return state.ready[variant]

    def _bind(self, state: _State, kind: str, spec: Any) -> Any:
        if kind == "constant":
            return spec
        if kind == "value":
            return follow(self.module, spec)
        if kind == "address":
            tensor = follow(self.module, spec)
            if tensor.is_inference() and not tensor.is_contiguous():
                raise Unbindable(f"{route_text(spec)} is strided and was made in inference mode")
            state.copies.append(dense := tensor.detach().contiguous())
            return dense.data_ptr()
        if kind == "class":
            return _find_class(spec[0] or self.shared.home, spec[1])
        library = self.shared.kernels.get(spec if kind == "entry" else spec["file"])
        if library is None:
            raise Unbindable("a kernel that cannot run here")
        if kind == "entry":
            return functools.partial(served, library)
        if kind == "kernel":
            return native.function(library, spec["function"])
        weights, biases = ([follow(self.module, route) for route in spec[key]] for key in ("weights", "biases"))
        return self.shared.products.bind(library, spec, weights, biases)


def _find_class(module: str, name: str) -> type:
    try:
        found = follow(importlib.import_module(module), name.split("."))
    except ImportError:
        found = ABSENT
    if not isinstance(found, type):
        raise Unbindable(f"the class {module}.{name} is not to be found")
    return found


def _unusual_mode() -> str | None:
    if torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps"):
        return "autocast"
    if torch._C._is_torch_function_mode_enabled() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return "a tracer or a torch mode"
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "a function transform"
    return None if torch.get_default_dtype() is torch.float32 else "another default dtype"

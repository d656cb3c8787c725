"""Runs a model's workload, and traces each of its modules on every kind of call that it gets."""

import contextlib
import contextvars
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from kexp.compiler.capture.listening import listening
from kexp.compiler.capture.places import located
from kexp.compiler.capture.recording import Recording
from kexp.compiler.capture.tracing import Trace, is_decorated, parameters, trace
from kexp.compiler.capture.twins import Twins
from kexp.compiler.ir import Untraceable, leaves
from kexp.errors import KexpError
from kexp.runtime.dispatch import by_name
from kexp.runtime.guards.code import LITERALS
from kexp.runtime.guards.paths import AttrPath, Values
from kexp.runtime.structure import Structure, structure

Call = tuple[Sequence[Any], Mapping[str, Any]] | Callable[[nn.Module], object]

SIZES = ("leaf", "layer", "model")  # a layer has children, but no stack of repeated blocks
MAX_TRACES = 32  # per region: a call that fails all their checks tries each in turn


@dataclass
class Region:
    path: str
    size: str
    parameters: list[str]
    traces: list[Trace] = field(default_factory=list)  # none covers another's call


@dataclass
class Example:
    """A call of an outermost traced region. Its trace keeps the example arguments."""

    call: int  # the index in `calls`
    path: str
    trace: Trace
    repeats: int = 1


@dataclass(frozen=True)
class Regions:
    regions: list[Region]
    refused: dict[str, str]  # by the module's path: why some call of it cannot be a flat forward
    refused_at: dict[str, int]  # for the same modules: the index in `calls` of the first such call
    examples: list[Example]
    structure: Structure


def attr_path_of(path: str) -> AttrPath:
    return tuple(path.split(".")) if path else ()


def find_regions(model: nn.Module, calls: Sequence[Call], nested: bool = True) -> Regions:
    """A call is the model's `(args, kwargs)`, or a function that runs a workload on it. The model is left as it was.

    Without `nested`, no module is traced inside one that has been.
    """
    if model.training:
        raise KexpError("The model is in training mode, in which kexp's kernels never run; call its eval() first.")
    finder, refused_at = _Finder(model, nested), dict[str, int]()
    with listening(finder.model, finder.listener), torch.no_grad():
        for finder.call, call in enumerate(calls):
            call(model) if callable(call) else model(*call[0], **call[1])
            refused_at = dict.fromkeys(finder.refused, finder.call) | refused_at
    regions = [finder.regions[path] for path, _ in model.named_modules() if path in finder.regions]
    traced = [region for region in regions if region.traces]
    return Regions(traced, finder.refused, refused_at, finder.examples, structure(model))


@dataclass
class _Kind:
    """Calls of one module with the same signature, as summarised by `_sketch`."""

    tries: int
    traced: bool = False
    example: Example | None = None
    switches: dict[AttrPath, bool] = field(default_factory=dict)  # of its last trace
    call: int = 0  # the last of the workload's calls in which they were looked at


class _Finder:
    def __init__(self, model: nn.Module, nested: bool) -> None:
        self.model, self.nested, self.call = model, nested, 0
        self.regions: dict[str, Region] = {}
        self.refused: dict[str, str] = {}
        self.examples: list[Example] = []
        self._kinds: dict[tuple[Any, ...], _Kind] = {}
        self._twins = Twins()
        self._recording: Recording | None = None
        self._surrounded = False
        self._is_repeat = False  # the running call of an outer module took a path that was traced before

    def listener(self, path: str, module: nn.Module) -> Callable[..., Any]:
        names = parameters(module)

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            recording, surrounded, is_repeat = self._recording, self._surrounded, self._is_repeat
            if recording is not None:
                site, recording.site = recording.site, attr_path_of(path)
            elif self.nested or not surrounded:
                self._surrounded = self._visit(path, module, names, args, kwargs) or surrounded
            try:
                return type(module).forward(module, *args, **kwargs)
            finally:
                self._surrounded, self._is_repeat = surrounded, is_repeat
                if recording is not None:
                    recording.site = site

        return forward

    def _visit(self, path: str, module: nn.Module, names: list[str], args: Any, kwargs: Any) -> bool:
        """Trace the call unless enough similar ones have been. Return whether calls of its kind are traceable."""
        arguments = by_name(names, args, kwargs)
        values = leaves(arguments.values())
        if any(isinstance(value, torch.Tensor) and value.is_nested for value in values):
            return False
        key: tuple[Any, ...] = (path, is_decorated(module) and len(args), *arguments, *map(_sketch, values))
        if not self._surrounded:
            key += (self.call, next((value.shape for value in values if isinstance(value, torch.Tensor)), None))
        # An object such as a cache may be empty on one call and filled on the next.
        stateful = any(not isinstance(value, (torch.Tensor, *LITERALS)) for value in values)
        kind = self._kinds.setdefault(key, _Kind(tries=2 if stateful else 1))
        if kind.call != self.call:  # the workload may have flipped a setting since
            kind.call, now = self.call, Values(module)
            if any(now[switch] is not value for switch, value in kind.switches.items()):
                kind.tries, kind.switches = 2 if stateful else 1, {}
        if not kind.tries:
            if kind.example:
                kind.example.repeats += 1
            return kind.traced
        kind.tries -= 1
        if self._is_repeat and kind.traced:
            return True
        is_shared = self._surrounded and not stateful  # an example keeps its own tensors and sites
        twin = self._twins.find(module, args, kwargs) if is_shared else None
        try:
            traced = twin or self._trace(path, module, args, kwargs)
        except Untraceable as refusal:
            self.refused.setdefault(path, f"it {located(refusal, module)}")
            kind.traced, kind.example = False, None
            return False
        kind.traced, kind.switches = True, traced.switches
        if is_shared and not twin:
            self._twins.add(module, args, kwargs, traced)
        region = self.regions.setdefault(path, Region(path, _size(module), names))
        if not self._surrounded:
            self.examples.append(example := Example(self.call, path, traced))
            kind.example = example
        is_new = self._keep(region, traced, is_example=not self._surrounded)
        self._is_repeat = not is_new
        if is_new and module is self.model and is_decorated(module) and not stateful:
            with contextlib.suppress(Untraceable):
                self._keep(region, self._trace(path, module, *_respelled(names, args, kwargs)), is_example=False)
        return True

    def _trace(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> Trace:
        recording = self._recording = Recording()
        recording.site = attr_path_of(path)
        try:
            return contextvars.copy_context().run(trace, module, args, kwargs, recording, type(self.model).__module__)
        finally:
            self._recording = None
            recording.close()

    def _keep(self, region: Region, traced: Trace, is_example: bool) -> bool:
        """Add a trace to the region. Return False if an earlier trace already covers its calls."""
        if not is_example:
            for step in traced.graph.steps:
                step.example = None
        if any(earlier.covers(traced) for earlier in region.traces):
            return False
        region.traces = [*(earlier for earlier in region.traces if not traced.covers(earlier)), traced][:MAX_TRACES]
        return True


def _respelled(names: list[str], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Swap positional and keyword style, since people write both `model(ids)` and `model(input_ids=ids)`."""
    if args:
        return (), by_name(names, args, kwargs)
    first = [name for name in names[:1] if name in kwargs]
    return [kwargs[name] for name in first], {name: kwargs[name] for name in kwargs if name not in first}


def _sketch(value: Any) -> Any:
    """Summarise a value by what code usually branches on: sizes of 1, and whether a mask hides anything."""
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, LITERALS) else type(value)
    if value.layout is not torch.strided:
        return value.layout
    return value.dtype, *(size == 1 for size in value.shape[1:]), value.is_floating_point() or bool(value.all())


def _size(module: nn.Module) -> str:
    if not module._modules:
        return "leaf"
    for inner in module.modules():
        stacked = [type(child) for child in inner.children() if child._modules]
        if isinstance(inner, nn.ModuleList | nn.Sequential) and len(stacked) > len(set(stacked)):
            return "model"
    return "layer"

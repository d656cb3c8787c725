"""Traces one call of a module, by running it on the real tensors with symbolic sizes.

The resulting forward has no lasting side effect until its last lines, so a check may fail at any point: a condition on
a mask's values or a cache's length can be checked just where the original code read it.
"""

import contextlib
import contextvars
import gc
import inspect
import re
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from kexp.compiler.capture.attributes import Watcher, as_untraceable
from kexp.compiler.capture.bytecode import following
from kexp.compiler.capture.fast_paths import hidden_mode
from kexp.compiler.capture.object_state import changes
from kexp.compiler.capture.outputs import outcome
from kexp.compiler.capture.recording import Recording
from kexp.compiler.capture.tracer import Tracer, finish
from kexp.compiler.ir import Graph, Untraceable
from kexp.compiler.shapes import OF_SIZES
from kexp.runtime.dispatch import by_name
from kexp.runtime.guards.code import LITERALS
from kexp.runtime.guards.describe import describe, obstacle
from kexp.runtime.guards.paths import CONTAINERS, AttrPath, Values


@dataclass(frozen=True)
class Trace:
    graph: Graph
    known: dict[sympy.Symbol, Any]  # what declared symbols must equal
    arguments: tuple[str, ...]
    positional: int | None  # how many of them were passed by position, where the traced code could tell
    guards: dict[AttrPath, str]
    control_path: tuple[Any, ...]  # equal for two calls that took the same control-flow path
    devices: tuple[torch.device, ...]
    home: str  # the Python module that defines the model's class
    switches: dict[AttrPath, bool]  # the guarded attributes that are True or False, and their values

    def covers(self, other: "Trace") -> bool:
        """Whether the call that `other` traced passes this trace's checks."""
        is_flipped = any(other.switches.get(path, value) is not value for path, value in self.switches.items())
        if is_flipped or self.control_path != other.control_path:
            return False
        hint, checks = other.graph.hint, [step for step in self.graph.steps if step.detail is OF_SIZES]
        return hint(self.known) == hint(self.known.values()) and all(
            eval(step.function.format(*hint(step.args)))  # comparisons of integers, as `Sizes` wrote them
            for step in checks
        )


def parameters(module: nn.Module) -> list[str]:
    listed = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [parameter.name for parameter in listed if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def is_decorated(module: nn.Module) -> bool:
    """Whether the forward is wrapped, so that its code may see how each argument was passed."""
    return any(hasattr(type(module).forward, name) for name in ("__wrapped__", "__signature__"))


def trace(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], recording: Recording, home: str) -> Trace:
    """Raises `Untraceable`. The module and the arguments are left as they were."""
    _refuse_obstacle(module, [])
    watcher, tracer = Watcher(recording), Tracer(recording)
    try:
        return _trace(watcher, tracer, module, args, kwargs, home)
    except Untraceable as refusal:
        traceback.clear_frames(refusal.__traceback__)
        raise
    finally:  # left in reference cycles, the arguments and their autograd graphs would outlive the call
        watcher.watched, watcher.latest, watcher.refusal, tracer.refusal = {}, None, None, None
        watcher.accident = None


def _trace(watcher: Watcher, tracer: Tracer, module: nn.Module, args: Any, kwargs: Any, home: str) -> Trace:
    recording, arguments = watcher.recording, by_name(parameters(module), args, kwargs)
    with torch.inference_mode(False), torch.no_grad():
        with _undone(watcher):
            with watcher.unseen():
                _watch_call(watcher, module, arguments)
            with hidden_mode(), tracer, following(watcher):
                returned = type(module).forward(module, *args, **kwargs)
            if refusal := tracer.refusal or watcher.refusal:  # the traced code caught it
                raise refusal
            if watcher.accident:
                raise watcher.accident
            with watcher.unseen():
                result, writes = outcome(watcher, returned)
                recording.steps.extend(writes)
                recording.require_given_unchanged()
                for tensor, path in watcher.outside_tensors:
                    if recording.knows(tensor):  # a use of any other global tensor has been rejected
                        watcher.guard_tied(tensor, path)
                outside = _guard_outside_modules(watcher, module)
        guards = _described(values := Values(module), watcher.guarded)
    _refuse_obstacle(module, outside)
    if watcher.ids and re.search("|".join(map(str, watcher.ids)), repr(guards)):
        raise Untraceable("looks an object up by its id")
    graph, known, control_path = finish(tracer, result)
    positional = len(args) if is_decorated(module) else None
    control_path = (sorted(arguments), positional, *control_path)
    devices, switches = tuple(recording.devices), {path: values[path] for path in guards if _is_switch(values, path)}
    return Trace(graph, known, tuple(arguments), positional, guards, control_path, devices, home, switches)


def _watch_call(watcher: Watcher, module: nn.Module, arguments: dict[str, Any]) -> None:
    watcher.state(module, ())
    watcher.namespaces.definitions(type(module), "forward")
    watcher.state(torch, (("module", "torch"),))
    watcher.state(Tensor, (("module", "torch"), "Tensor"))
    for name in sorted(arguments, key=lambda name: not isinstance(arguments[name], Tensor)):
        watcher.arguments.add(arguments[name], "arguments[{}]", name)
    named = parameters(module)
    if len(extra := [name for name in arguments if name not in named and type(arguments[name]) not in LITERALS]) > 1:
        watcher.recording.check("[name for name in arguments if name in {}] == {}", extra, extra)  # their order


def _described(values: Values, paths: Collection[AttrPath]) -> dict[AttrPath, str]:
    """Describe each value once, however many paths lead to it, as they do to a layer's class."""
    found = [values[path] for path in paths]
    texts = {key: describe(value) for key, value in {id(value): value for value in found}.items()}
    return {path: texts[id(value)] for path, value in zip(paths, found, strict=True)}


def _is_switch(values: Values, path: AttrPath) -> bool:
    is_attribute = all(type(key) is str for key in path) and not isinstance(values[path[:-1]], CONTAINERS)
    return type(values[path]) is bool and is_attribute


def _refuse_obstacle(module: nn.Module, outside: list[nn.Module]) -> None:
    if reason := obstacle(module, outside):
        raise Untraceable(f"has {reason}".replace("has training", "is in training"))


@contextlib.contextmanager
def _undone(watcher: Watcher) -> Iterator[None]:
    """Undo the traced code's side effects, and raise `Untraceable` for those that a flat forward would not repeat."""
    random_state, collects = torch.get_rng_state(), gc.isenabled()
    gc.disable()  # a finaliser would look like code that the forward runs
    try:
        yield
        if torch.is_grad_enabled():
            raise Untraceable("leaves gradients switched on")
        if not torch.equal(random_state, torch.get_rng_state()):
            raise Untraceable("draws random numbers")
        if changes(contextvars.copy_context(), watcher.namespaces.context):
            raise Untraceable("sets a context variable")
    except Untraceable:
        raise
    except Exception as error:  # the module can run arbitrary code
        raise Untraceable(str(watcher.refusal or as_untraceable(error))) from error
    finally:
        changed = watcher.namespaces.undo_stores()
        watcher.restore()
        watcher.recording.restore()
        torch.set_rng_state(random_state)
        if collects:
            gc.enable()
    if changed:
        raise Untraceable(f"changes {changed}", watcher.stores.get(changed.rpartition(".")[2]))


def _guard_outside_modules(watcher: Watcher, module: nn.Module) -> list[nn.Module]:
    """Guard `training` on the modules that it uses but does not contain, which its `eval()` misses; return them."""
    inside = set(module.modules())
    outside = [one.value for one in watcher.watched.values() if isinstance(one.value, nn.Module)]
    outside = [one for one in outside if one not in inside]
    watcher.guarded |= {(*watcher.path_of(one), "training"): None for one in outside}
    return outside
